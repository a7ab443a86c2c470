"""What a row means, from its columns."""
