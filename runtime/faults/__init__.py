"""What happens when something fails: emergency checkpoints, and time limits on users' code."""
