"""Tokenized sources, kept on disk by their content."""
