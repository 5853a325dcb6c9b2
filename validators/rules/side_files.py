"""Rules about the files beside the weights."""
