"""Readers of users' data files: JSON, CSV, Parquet and hub data sets."""
