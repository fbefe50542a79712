"""The language server. Its process imports neither torch nor users' code.

Only `trust` works without pygls.
"""
