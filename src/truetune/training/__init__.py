"""The Trainer, and the loop that drives it."""
