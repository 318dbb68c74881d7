"""Partial rollouts, for `rollout.in_flight` above 1. Samples go on from step to step. Start at stream.py."""
