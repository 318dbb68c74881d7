"""The built-in engine, which samples from the trainer's own weights in plain PyTorch. Start at torch_engine.py."""
