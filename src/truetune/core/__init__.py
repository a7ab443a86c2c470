"""The data types that every kind of training shares: trees, batches and steps."""
