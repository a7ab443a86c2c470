"""Whole models that are loaded, merged, written and compared a tensor at a time."""
