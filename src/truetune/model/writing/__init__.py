"""Writing a model or an adapter as a folder that other programs load. `writer.py` is the way in."""
