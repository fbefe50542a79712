"""Whether a file may run: its project's settings must ask for it, and the user must agree."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

from .._dryrun import Job
from .trust import folders_to_trust, is_trusted, set_trust

Planner: TypeAlias = Callable[[Path, str], Job | None]
"""Gives the job for a file and its text, if the settings ask. Bad ones raise `ValueError`."""

_YES, _NO = "Trust", "Not now"


class Consent:
    """It asks about each folder once, and calls `granted` after a yes."""

    def __init__(
        self, server: LanguageServer, planner: Planner, granted: Callable[[], None]
    ) -> None:
        self._server, self._planner, self._granted = server, planner, granted
        self._questions: dict[Path, asyncio.Task[None]] = {}
        self._complaint = ""

    def job(self, path: Path, source: str) -> Job | None:
        """The settings and the list are read each time, so either can be withdrawn."""
        try:
            job = self._planner(path, source)
        except (ValueError, OSError) as error:
            self._complain(str(error))
            return None
        for folder in folders_to_trust(job.path, job.root) if job else ():
            if not is_trusted(folder):
                if folder not in self._questions:
                    self._questions[folder] = asyncio.create_task(self._ask(folder))
                return None
        return job

    async def _ask(self, folder: Path) -> None:
        question = types.ShowMessageRequestParams(
            types.MessageType.Warning,
            f"To find shape mistakes, typedtd would run code from {folder} whenever you open or "
            "save a file. Do you trust this project's authors?",
            [types.MessageActionItem(_NO), types.MessageActionItem(_YES)],
        )
        try:
            answer = await self._server.window_show_message_request_async(question)
            if answer is not None and answer.title == _YES:
                set_trust(folder, True)
                self._granted()
        except JsonRpcException:  # this editor cannot ask
            self._complain(f"for dry runs in {folder}, run `typedtd lsp --trust` there")
        except OSError as error:
            self._complain(str(error))

    def _complain(self, reason: str) -> None:
        if reason != self._complaint:
            self._complaint = reason
            message = types.ShowMessageParams(types.MessageType.Warning, f"typedtd: {reason}")
            self._server.window_show_message(message)
