"""What compare.py does: read runs, sweeps and evaluations, pair their held-out examples, and plot their curves."""
