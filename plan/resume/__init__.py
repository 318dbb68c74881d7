"""Decides whether and how a run resumes from what its output folder already holds."""
