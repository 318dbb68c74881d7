"""Loading, FSDP2, LoRA, the packed pass, teachers and the two engines."""
