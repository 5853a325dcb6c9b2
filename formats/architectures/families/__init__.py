"""One module for each family, or for a few close ones."""
