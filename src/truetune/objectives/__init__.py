"""Pure functions from log-probabilities to a summed loss."""
