"""The proof that two checkpoints hold the same model."""
