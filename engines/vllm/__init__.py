"""vLLM inside the trainer's process, and the sync of weights to it."""
