"""What the commands write: files and tables."""
