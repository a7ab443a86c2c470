"""A simulated NVIDIA GPU. docs/gpu.md says what it shows, and what it cannot."""
