"""What a run takes, worked out before any weights load."""
