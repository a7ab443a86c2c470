"""Weight files: finding, reading, writing and checking them, a tensor at a time."""
