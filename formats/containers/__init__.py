"""The files that hold tensors and settings. Each module reads and writes one kind."""
