"""Mixtures of experts, whose matrices transformers keeps stacked: a tensor of `[experts, rows, columns]`."""
