"""Whether a model fits a card."""
