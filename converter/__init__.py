"""Plan, rewrite, stream, prove and publish."""
