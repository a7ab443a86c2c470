"""How good a model is: its loss and metrics on held-out rows."""
