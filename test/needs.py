"""Packages that the README's test command does not install, and torch's releases."""

import importlib
import os

import pytest


def needed(module):
    """A client library. Without it the tests skip, but not where all clients must be there."""
    if os.environ.get("TYPEDTD_ALL_CLIENTS"):
        return importlib.import_module(module)
    return pytest.importorskip(module)
