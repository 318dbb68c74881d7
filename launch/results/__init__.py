"""What a sweep has found: where each run stands, how the variants rank, and what sets them apart."""
