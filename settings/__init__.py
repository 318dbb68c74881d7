"""The config: its typed schema, and the code that reads YAML files and command-line overrides into it."""
