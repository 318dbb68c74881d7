"""The task `reasoning_gym`."""
