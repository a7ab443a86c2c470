"""Rows to token paths, through the chat template."""
