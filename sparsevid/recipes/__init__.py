"""The options of a run, from flags, YAML files and presets."""
