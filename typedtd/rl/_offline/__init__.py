"""Episodes and windows from a dataset that stays on disk."""
