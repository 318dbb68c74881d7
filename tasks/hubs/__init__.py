"""Adapters for the environment hubs. Each plays its episodes as an agent does, through the endpoint."""
