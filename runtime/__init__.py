"""The process group, the run folder, checkpoints and logs."""
