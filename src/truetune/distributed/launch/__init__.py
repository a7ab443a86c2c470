"""Starting workers, finding their places, and ending them together."""
