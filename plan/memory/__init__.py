"""The memory plan: how much GPU memory a run needs, and the fastest settings that fit."""
