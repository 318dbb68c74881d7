"""The forward pass over packed rows, in which a shared prompt is computed once."""
