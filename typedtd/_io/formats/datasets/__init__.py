"""Datasets larger than memory: a directory of record files, and the commits that list them."""
