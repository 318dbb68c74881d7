"""Optional speed-ups of the forward and backward pass: `torch.compile` and CUDA graphs."""
