"""The typed schema, and reading YAML into it."""
