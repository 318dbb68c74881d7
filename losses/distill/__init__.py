"""Distillation from another model, or from the student itself with more context."""
