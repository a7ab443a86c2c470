"""The model's own samples: as steps to train on, and as answers to score."""
