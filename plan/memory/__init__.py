"""The memory plan: an estimate of the GPU memory that a run needs, and the fastest settings with which it fits."""
