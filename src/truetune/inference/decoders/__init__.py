"""Ways to get the next logits of the completions that are being written."""
