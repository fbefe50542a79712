"""What a dry run puts in place of an accelerator and of a command line."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def stand_in(script: Path) -> None:
    """For the rest of this process."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1", TORCH_COMPILE_DISABLE="1")
    os.environ.update(HF_HUB_OFFLINE="1", MPLBACKEND="agg")
    sys.argv = [str(script)]
    begin_casting, add_argument = torch.autocast.__init__, argparse.ArgumentParser.add_argument

    def cast_on_cpu(cast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        begin_casting(cast, "cpu", *args, **kwargs)

    def add_optional(parser: Any, *args: Any, **kwargs: Any) -> Any:
        action = add_argument(parser, *args, **kwargs)
        action.required = False
        return action

    replacements: list[tuple[Any, str, Any]] = [
        (torch.autocast, "__init__", cast_on_cpu),
        (argparse.ArgumentParser, "add_argument", add_optional),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.cuda, "set_device", lambda device: None),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


class OnCpu(TorchFunctionMode):
    """Keeps on the CPU what is sent to an accelerator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("cuda", "xpu", "pin_memory", "record_stream"):
            return args[0]
        if name == "to":
            args = (args[0], *map(_on_cpu, args[1:2]), *args[2:])
        for key in kwargs.keys() & {"device", "pin_memory"} if name != "device" else ():
            kwargs[key] = key == "device" and _on_cpu(kwargs[key])
        return func(*args, **kwargs)


def _on_cpu(device: Any) -> Any:
    is_device = isinstance(device, (str, torch.device)) or type(device) is int
    return "cpu" if is_device and str(device) != "meta" else device
