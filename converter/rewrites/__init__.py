"""Rewrites. Each takes a model and returns a view of it; no value is touched until it is written."""
