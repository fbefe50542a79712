"""Modules that take and give records."""
