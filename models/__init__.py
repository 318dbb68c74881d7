"""Loading, FSDP2, LoRA, the packed forward pass and teachers."""
