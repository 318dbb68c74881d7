"""Ways to start training: sweeps on one machine, jobs on a Slurm cluster, and `oneloop.run` from Python."""
