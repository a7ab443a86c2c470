"""Pieces of the page, as HTML."""
