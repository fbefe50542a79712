"""A Ray instance on this machine that talks to no other."""

from __future__ import annotations

import contextlib
import os
import shutil
import site
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, a process finds its own address by a socket to a public one.
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
}


@contextlib.contextmanager
def local_instance(**options: Any) -> Iterator[None]:
    """Run Ray on this machine alone, until the block ends.

    Unlike a bare `ray.init()`, it sends no usage statistics, and asks no cloud's metadata service
    about the machine.

    Args:
        options: For `ray.init`, such as `num_cpus`.
    """
    if ray.is_initialized():
        raise RuntimeError("Ray is running already. Use that instance, or call ray.shutdown()")
    runtime_env = dict(options.pop("runtime_env", None) or {})
    runtime_env["env_vars"] = {"HOME": str(Path.home()), **runtime_env.get("env_vars", {})}
    resources = {"TPU": 0, **(options.pop("resources", None) or {})}  # it would ask their type
    with contextlib.ExitStack() as stack:
        # Ray asks which cloud it is in, even with statistics off, unless its home has this file.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="typedtd-ray-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        ensure_token_if_auth_enabled()  # in the real home, which workers get back
        if (settings := Path.home() / ".ray").is_dir():
            shutil.copytree(settings, Path(home, ".ray"))
        stack.enter_context(_environment(_QUIET))
        # Ray has read that variable already, on import.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(ray.shutdown)
        with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
            options = {"include_dashboard": False} | options
            ray.init("local", resources=resources, runtime_env=runtime_env, **options)
        yield


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
