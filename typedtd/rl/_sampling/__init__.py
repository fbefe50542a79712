"""Choosing rows: the protocol of samplers, what they see, and the built-in ones."""
