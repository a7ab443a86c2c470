"""Images: their files, the model's processor, and their place among a path's tokens."""
