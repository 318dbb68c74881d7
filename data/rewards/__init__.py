"""Reward functions: how they are loaded and called, the built-in ones, and reward models."""
