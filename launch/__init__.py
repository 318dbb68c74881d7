"""Sweeps on one machine, and jobs on a Slurm cluster."""
