"""The checks of a run's config and data that prepare.py makes before any weights load."""
