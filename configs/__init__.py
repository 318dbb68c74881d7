"""The typed schema, its loader, and the YAML recipes."""
