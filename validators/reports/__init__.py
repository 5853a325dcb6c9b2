"""A document, and one file for each format that it prints in. Nothing here knows a command."""
