"""The settings, a group in each file."""
