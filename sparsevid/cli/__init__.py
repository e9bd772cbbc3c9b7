"""The `sparsevid` command, one file for each subcommand."""
