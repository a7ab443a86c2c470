"""A step's passes: its micro-batches, and the models that score them."""
