"""Measurements. Each is run from the root as `python -m benchmarks.NAME`."""
