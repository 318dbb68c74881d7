"""Tasks (examples, prompts, rewards, metrics) and file readers."""
