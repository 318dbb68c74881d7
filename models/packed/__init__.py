"""The forward pass over packed sequences, which has no padding and computes a shared prompt once. See packing.py."""
