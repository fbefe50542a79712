"""What steps mean: where episodes end, what is padding, and returns."""
