"""A record from one rank to another."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch

from .._base.errors import brief
from .._leaves import run
from .groups import Group
from .messages import Reception, checked_limit, decode, encode, failure
from .structure import overwriting


class Work:
    """A transfer or a reduction that has been started. If it is dropped, a thread waits for it."""

    def __init__(self, finish: Callable[[], object]) -> None:
        self._finish: Callable[[], object] | None = finish
        self._error: Exception | None = None
        self._waiting = threading.Lock()
        self._is_inference = torch.is_inference_mode_enabled()
        """Whether it was started in inference mode, whose tensors can be written only there."""
        self._orphaning: weakref.finalize[Any, Any] | None = None

    def _in_other_hands(self) -> Work:
        """A handle for a user, who may never wait."""
        handle = Work(self.wait)
        handle._orphaning = weakref.finalize(handle, _adopt, self)
        handle._orphaning.atexit = False
        return handle

    def wait(self) -> bool:
        """Block until it is over, write what has arrived, and raise if it has failed."""
        with self._waiting:
            if self._finish is not None:
                try:
                    with torch.inference_mode() if self._is_inference else nullcontext():
                        self._finish()
                except Exception as error:
                    self._error = error
                self._finish = None  # not after an interrupt, which leaves it to be waited for
                if self._orphaning is not None:
                    self._orphaning.detach()
        if self._error is not None:
            raise self._error
        return True


def _adopt(work: Work) -> None:
    threading.Thread(target=work.wait, name="typedtd dropped work", daemon=True).start()


_lock = threading.Lock()
_latest: dict[tuple[int, int, int], Future[Reception]] = {}
"""The last receive that is under way, for a group, a peer and a tag."""


class Link:
    """The way to one other rank, under one tag."""

    def __init__(self, name: str, rank: Any, group_rank: Any, group: Any, tag: Any) -> None:
        if (rank is None) == (group_rank is None):
            raise ValueError(f"give either {name} or group_{name}")
        if group is None and rank is None:
            raise ValueError(f"group_{name} is a rank within a group; give group too")
        if type(tag) is not int or not 0 <= tag < 2**31:
            raise ValueError(f"init_tag is an integer from 0 to 2**31 - 1, not {brief(tag)}")
        self._group, self._tag = Group(group), tag
        if rank is None:
            self._peer = self._group.member(group_rank, f"group_{name}", range(self._group.size))
        else:
            self._peer = self._group.member(rank, name)
        if self._peer == self._group.rank:
            raise ValueError(f"{name} is this rank itself")
        self._where = f"from {self._group.name(self._peer)}"

    def send(self, record: Any) -> Work:
        """Start sending a copy. If none can be made, the receiver is told why."""
        group, error = self._group, None
        try:
            message = encode(record, group.carrier)
        except Exception as caught:
            message = failure(error := caught)
        frames = message.frames(group.control)
        with _lock:  # so that two threads' frames do not interleave
            works = [group.raw.send([frame], self._peer, self._tag) for frame in frames]

        def finish() -> None:
            while works:  # each just once, even after an interrupt: gloo would wait again
                works.pop(0).wait()
            if error is not None:
                raise error

        return Work(finish)

    def _start(self, limit: int, in_background: bool) -> Future[Reception]:
        """Take the next message that no earlier receive will."""
        group, key = self._group, (id(self._group.raw), self._peer, self._tag)
        limit, future = checked_limit(limit), Future[Reception]()
        reception = Reception(self._where, limit, None, group.control, group.accelerator)
        with _lock:
            earlier, _latest[key] = _latest.get(key), future

        def take() -> None:
            try:
                if earlier is not None:
                    earlier.exception()
                if in_background and group.accelerator is not None:
                    torch.accelerator.set_device_index(group.accelerator)
                for frame in reception.frames():
                    group.raw.recv([frame], self._peer, self._tag).wait()
                future.set_result(reception)
            except BaseException as error:
                future.set_exception(error)
            with _lock:
                if _latest.get(key) is future:
                    del _latest[key]

        if in_background:
            # The body can be asked for only once the header is here. Were that left to `wait`,
            # two ranks that each wait for their send first would wait for ever.
            threading.Thread(target=take, name="typedtd irecv", daemon=True).start()
        else:
            take()
        return future

    def _record(
        self, reception: Reception, wanted: Any, device: torch.device | None, receiver: Any = None
    ) -> Any:
        tensors = reception.plan.arrangement.views(reception.body)
        return decode(reception.plan, tensors, wanted, self._where, device, receiver)

    def receive(self, wanted: Any, device: torch.device | None, limit: int) -> Any:
        """A new record."""
        return self._record(self._start(limit, False).result(), wanted, device)

    def receive_into(self, record: Any, limit: int, in_background: bool) -> Work:
        """Start receiving. The record is written when the work is waited for."""
        future = self._start(limit, in_background)

        def finish() -> None:
            source = self._record(future.result(), record._kin, None, record)
            steps = overwriting(record, source, self._where)
            with torch.no_grad():
                run(steps)

        return Work(finish)
