"""Quantised exports, in the compressed-tensors format that vLLM and transformers load."""
