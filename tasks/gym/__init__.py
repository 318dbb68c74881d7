"""The `reasoning_gym` task: problems that the reasoning-gym package generates and scores."""
