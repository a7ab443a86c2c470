"""What is done with a finished run: merge it, write GGUF, push it."""
