"""Objectives, advantages and divergences: tensors in, tensors out, no I/O."""
