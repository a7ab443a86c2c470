"""How good a model is: its scores on held-out rows, beside those of another model."""
