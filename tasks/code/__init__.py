"""The `code` task: one agent, or a helper and a main agent, write Python that is tested in a sandbox."""
