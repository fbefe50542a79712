"""Packages that the README's test command does not install, and newer releases of torch."""

import importlib
import importlib.util
import os

import pytest
import torch


def require(package):
    """Skip without a client library, but fail where all clients must be there."""
    if importlib.util.find_spec(package) is None:
        assert not os.environ.get("TYPEDTD_ALL_CLIENTS"), f"{package} is not installed"
        pytest.skip(f"needs {package}, which .ci/run installs", allow_module_level=True)


def needed(module):
    """Import from a client library, or skip."""
    require(module.partition(".")[0])
    return importlib.import_module(module)


def since_torch(release, what):
    """Marks a test of something that older releases of torch cannot do."""
    return pytest.mark.skipif(torch.__version__ < release, reason=f"{what} needs torch {release}")


with_float4 = since_torch("2.8", "the dtype float4_e2m1fn_x2")
