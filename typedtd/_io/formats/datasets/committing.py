"""Adding versions to a dataset, beside any number of other writers and with no lock."""

from __future__ import annotations

import contextlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from ...._base.errors import FileFormatError
from ...atomic import locked, replacing, sync_directory
from ...creating import check_creates, contents, create
from ...paths import Place
from ...remote import Remote
from .commits import Commit
from .drafts import alive, discard, drafts_of, sweep
from .history import COMMITS, LATEST, SPANS, file_of, latest_commit, read_commit, read_commits
from .manifest import FORMAT, MANIFEST, Shard, is_dataset, manifest_text, read_manifest


class Committer:
    """One writer's part in a dataset, which it makes if that is not there.

    `check` sees the newest commit before anything is put after it, and may refuse.
    """

    def __init__(self, folder: Place, check: Callable[[Commit], object]) -> None:
        self.folder, self._check, self.id = folder, check, secrets.token_hex(8)
        self._unsure: Commit | None = None
        """A commit whose write has failed, and may have been made all the same."""
        exists = _check_folder(folder)
        self.drafts = drafts_of(folder, self.id)
        self._life = contextlib.ExitStack()
        try:
            self._life.enter_context(alive(self.drafts))
            self._begin(exists)
        except BaseException:
            self.end(is_tidy=True)
            raise

    def _begin(self, exists: bool) -> None:
        folder = self.folder
        check_creates(folder, self.drafts)
        if not exists:
            create(folder / MANIFEST, manifest_text([]), self.drafts)
        manifest = read_manifest(folder)
        self.head = latest_commit(folder)
        """The newest commit that it has seen."""
        self._check(self.head)
        if manifest.format != FORMAT:
            _upgrade(folder)
            self._look()
        if isinstance(folder, Path):
            (folder / COMMITS).mkdir(exist_ok=True)
            if not exists:
                sync_directory(folder.parent)
            sweep(folder)

    def _look(self) -> None:
        if (head := latest_commit(self.folder)).version < self.head.version:
            raise FileFormatError(f"{self.folder}: its version {self.head.version} has gone")
        self.head = head

    def commit(self, shards: list[Shard], starts: list[int]) -> None:
        """Make one version of these shards, and take them out of the list.

        After an error, give the list again, perhaps with more. No shard is committed twice.
        """
        if isinstance(self.folder, Path):
            sync_directory(self.folder)
        while True:
            self._look()
            if (unsure := self._unsure) and unsure.version <= self.head.version:
                landed = set(read_commit(self.folder, unsure.version).shards)
                shards[:] = [shard for shard in shards if shard not in landed]
                self._unsure = None
            if not shards:
                return
            self._check(self.head)
            if isinstance(self.folder, Path):
                for shard in shards:
                    shard.path_in(self.folder)
            self._unsure = commit = self.head.followed_by([*shards], starts)
            if create(file_of(self.folder, commit.version), commit.line(), self.drafts):
                self.head, shards[:], self._unsure = commit, [], None
                with contextlib.suppress(OSError, FileFormatError):  # the rows are committed
                    self._note(commit.version)
                return

    def _note(self, version: int) -> None:
        """Save readers the search for the newest commit, and the reading of each."""
        text, latest = f"{version}\n".encode(), self.folder / LATEST
        if isinstance(latest, Path):
            (draft := self.drafts / LATEST).write_bytes(text)
            draft.replace(latest)
        else:
            latest.change(lambda system, path: system.pipe_file(path, text))
        for span in reversed(SPANS[:-1]):
            if version % span == 0:
                first, smaller = version - span + 1, SPANS[SPANS.index(span) + 1 :]
                lines = map(Commit.line, read_commits(self.folder, first, version, smaller))
                create(file_of(self.folder, first, span), b"".join(lines), self.drafts)

    def end(self, *, is_tidy: bool) -> None:
        """Remove its drafts and, unless it `is_tidy`, the shards that it did not commit."""
        # A request that has failed can still reach a server.
        may_land = self._unsure.shards if self._unsure and isinstance(self.folder, Remote) else []
        with contextlib.suppress(OSError, FileFormatError), self._life:
            if not is_tidy:
                discard(self.folder, self.id, may_land)
        shutil.rmtree(self.drafts, ignore_errors=True)


def _check_folder(folder: Place) -> bool:
    """Whether it is a dataset already. One that holds anything else is refused."""
    if contents(folder / MANIFEST) is not None:
        return True
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    is_taken = folder.is_file() or any([not name.startswith(".") for name in names])
    if is_taken and not is_dataset(folder):  # which another writer may just have made of it
        raise FileFormatError(f"{folder}: it is neither empty nor a dataset, and is left alone")
    return False


def _upgrade(folder: Place) -> None:
    """Make format 1's rows version 0. Its writers commit under this lock, and will refuse to."""
    with locked(folder / ".lock") if isinstance(folder, Path) else contextlib.nullcontext():
        if (manifest := read_manifest(folder)).format != FORMAT:
            with replacing(folder / MANIFEST) as file:
                file.write(manifest_text(manifest.shards))
