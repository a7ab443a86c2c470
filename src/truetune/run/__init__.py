"""A run from settings to a saved model: set-up, the loop, checkpoints, metrics and evaluation."""
