"""The command `lsp`."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import BinaryIO

from .._dryrun import Job
from .._lsp.trust import folders_to_trust, set_trust, trust_file
from .dryrun import job_for
from .outcome import CannotRun, Exit
from .settings import settings


def lsp(arguments: argparse.Namespace) -> Exit:
    """Serve an editor, or change whether a project is trusted."""
    if folder := arguments.trust or arguments.distrust:
        return _change_trust(Path(folder).resolve(), is_granted=bool(arguments.trust))
    _leave_the_folder()
    if importlib.util.find_spec("pygls") is None:
        raise CannotRun("the language server needs pygls. Install typedtd with its `lsp` extra")
    from .._lsp.server import serve

    serve(_plan, *_take_streams())
    return Exit.OK


def _plan(path: Path, source: str) -> Job | None:
    try:
        found = settings(path.parent)
        return job_for(path, source, *found) if found and found[1]["dryrun-on-save"] else None
    except CannotRun as reason:
        raise ValueError(str(reason)) from None


def _change_trust(folder: Path, is_granted: bool) -> Exit:
    found = settings(folder)
    if is_granted and not (found and folder.is_dir()):
        raise CannotRun(f"{folder} is not in a project whose pyproject.toml has [tool.typedtd]")
    project = folders_to_trust(folder, found[0])[-1] if found else folder
    try:
        set_trust(project, is_granted)
    except OSError as error:
        raise CannotRun(str(error)) from None
    print(f"{project} is {'now' if is_granted else 'no longer'} trusted, in {trust_file()}")
    if is_granted and found and not found[1]["dryrun-on-save"]:
        print("For dry runs in the editor, also set dryrun-on-save = true under [tool.typedtd]")
    return Exit.OK


def _leave_the_folder() -> None:
    """An editor starts us in a project that may not be trusted, so nothing is imported from there.

    multiprocessing's helpers would look in the current folder, whatever `sys.path` says.
    """
    here, installed = Path.cwd().resolve(), Path(__file__).resolve().parents[2]

    def kept(entries: list[str]) -> list[str]:
        paths = [Path(entry).resolve() for entry in entries]
        return [str(path) for path in paths if path != here or path == installed]

    sys.path[:] = kept(sys.path)
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(kept(os.environ["PYTHONPATH"].split(os.pathsep)))
    os.chdir(sys.prefix)


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep standard input and output for the protocol, out of reach of `print` and of children."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return incoming, outgoing
