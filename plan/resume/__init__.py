"""Whether and how a run continues from what its folder already holds."""
