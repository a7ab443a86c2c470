"""The models that a run opens beside its own, and what is saved with a result."""
