"""Rewrites, one file each. Each takes a draft and returns another; no value is computed until it is written."""
