"""A model and its optimizer in each layout."""
