"""The inference engines that sample completions: vLLM, and a built-in one in plain PyTorch."""
