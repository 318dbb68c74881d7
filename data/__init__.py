"""File readers, chat templates, `Task` and reward functions."""
