"""Evaluation on held-out examples, during training and in evaluate.py."""
