"""Datasets larger than memory: a directory of record files, and a manifest."""
