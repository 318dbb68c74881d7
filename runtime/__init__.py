"""What every run needs around its training: the process group, the run folder, checkpoints, logs and failures."""
