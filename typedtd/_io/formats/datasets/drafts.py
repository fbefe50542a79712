"""A writer's files before they are committed, and the removal of those that never are."""

from __future__ import annotations

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from ...._base.errors import FileFormatError
from ...atomic import locked
from ...paths import Place
from ..recordfile.reader import RecordFile
from .history import every_shard, latest_number
from .manifest import SHARD_NAME, Shard

WRITERS = ".writers"


def drafts_of(folder: Place, writer: str) -> Path:
    """Make a local folder for a writer's drafts, from which they can be moved into the dataset."""
    if not isinstance(folder, Path):
        return Path(tempfile.mkdtemp(prefix="typedtd-"))
    (drafts := folder / WRITERS / writer).mkdir(parents=True, exist_ok=True)
    return drafts


def publish(draft: Path, folder: Place, name: str) -> Shard:
    """Move a record file into the dataset, as a shard of the writer with this name."""
    with RecordFile(draft, outlined=False) as file:
        shard = Shard(draft.name, file.batch[0], file.size, name, file.fingerprint)
    if isinstance(folder, Path):
        draft.replace(folder / draft.name)
    else:
        (folder / draft.name).upload(draft)
        draft.unlink()
    return shard


@contextlib.contextmanager
def alive(drafts: Path) -> Iterator[None]:
    """Show this machine's other writers that the drafts are in use, if the disk has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(locked(drafts / "lock"))
            (drafts / "host").write_text(socket.gethostname())
        yield


def sweep(folder: Path) -> None:
    """Remove what dead writers left. Only their own machine can be sure that they are dead."""
    for drafts in (folder / WRITERS).iterdir():
        with contextlib.suppress(OSError, FileFormatError):
            if drafts.is_symlink() or (drafts / "host").read_text() != socket.gethostname():
                continue
            with locked(drafts / "lock", wait=False):
                discard(folder, drafts.name)
            shutil.rmtree(drafts)


def discard(folder: Place, writer: str, kept: Collection[Shard] = ()) -> None:
    """Remove the shards that a writer, which has ended, did not commit."""
    matches = [SHARD_NAME.fullmatch(path.name) for path in folder.iterdir()]
    if own := {match[0] for match in matches if match and match["writer"] == writer}:
        wanted = [*kept, *every_shard(folder, latest_number(folder))]
        for name in own - {shard.file for shard in wanted}:
            (folder / name).unlink(missing_ok=True)
