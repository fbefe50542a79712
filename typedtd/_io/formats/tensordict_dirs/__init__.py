"""The directories that tensordict's `save` and `memmap` write."""
