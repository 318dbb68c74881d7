"""Compiled layers, and passes that are replayed as CUDA graphs."""
