"""Streams of tokens: Megatron files, and windows over text."""
