"""The storages other than a dict, and the records that are made of other records."""
