"""A run's folder: its set-up, checkpoints, resuming and saving."""
