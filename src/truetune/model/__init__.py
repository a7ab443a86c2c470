"""A Hugging Face causal LM as a scorer of batches: loading, adapters, attention, head and checks."""
