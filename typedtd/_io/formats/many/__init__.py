"""Several files as one table: a folder, a pattern or a list."""
