"""Checkpoint files, config dialects, architectures, the canonical layer and the layouts."""
