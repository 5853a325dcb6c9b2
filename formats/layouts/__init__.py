"""The layouts, each of which recognises, reads and writes itself. registry.py lists them."""
