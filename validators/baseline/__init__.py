"""What changed since the last release."""
