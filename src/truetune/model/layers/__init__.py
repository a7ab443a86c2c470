"""What the scorer replaces or hooks in a model's layers."""
