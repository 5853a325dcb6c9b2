"""What a model family is made of: its tensors, their roles, and the settings that define its function."""
