"""What samples: vLLM, and the built-in engine."""
