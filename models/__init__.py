"""The model that is trained: loading, sharding with FSDP2, LoRA and the forward pass. Start at network.py."""
