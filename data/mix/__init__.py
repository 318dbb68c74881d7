"""The task `mix`, which trains on several tasks at once."""
