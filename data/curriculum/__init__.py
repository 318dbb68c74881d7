"""Curricula, which choose the training examples of each step by the rewards that they got before."""
