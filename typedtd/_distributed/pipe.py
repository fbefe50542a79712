"""Records over a UCXX endpoint."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Coroutine, Iterable
from typing import Any, Generic, TypeVar, overload

import torch
from torch import Tensor
from typing_extensions import Self

from .._base.errors import LockedError, MessageError, ValidationError
from .._base.libraries import library
from .._record import Device, R, Record, to_device
from .admission import Gate, checked_secret, introduce, note_addresses
from .messages import class_for, decode, encode
from .structure import commit, overwriting
from .wire import MAX_BYTES, Plan, Reception, checked_limit, empty_buffer, explaining, failure

_T = TypeVar("_T")
_Arrival = TypeVar("_Arrival", bound=Record)

_WHERE = "from the pipe"


class Pipe(Generic[_Arrival]):
    """The whole of `TensorDictPipe`, which only tells checkers the base class of what arrives."""

    def __init__(
        self,
        endpoint: Any,
        *,
        consolidated: bool = True,
        listener: Any = None,
        max_bytes: int = MAX_BYTES,
        reuse_buffer: bool = False,
    ) -> None:
        self._endpoint, self._listener, self._limit = endpoint, listener, checked_limit(max_bytes)
        self._sending, self._receiving = asyncio.Lock(), asyncio.Lock()
        self._arriving: asyncio.Future[Reception] | None = None
        self._wanted: Any = None
        """The class to receive as, while a call is waiting."""
        self._reuses = reuse_buffer
        self._forms: Any = None
        self._buffer = empty_buffer(0)
        self._tensors: list[Tensor] = []

    @classmethod
    async def connect(
        cls,
        host: str,
        port: int,
        *,
        secret: str | bytes | None = None,
        consolidated: bool = True,
        max_bytes: int = MAX_BYTES,
        reuse_buffer: bool = False,
    ) -> Self:
        """A pipe to a process that listens, with its `secret` if it has one."""
        limit, key, ucxx = checked_limit(max_bytes), checked_secret(secret), library("ucxx")
        try:
            async with contextlib.AsyncExitStack() as on_failure:
                endpoint = await ucxx.create_endpoint(host, port)
                on_failure.push_async_callback(endpoint.close)
                try:
                    if key is not None:
                        await introduce(endpoint, key)
                except ucxx.exceptions.UCXError as error:
                    raise PermissionError(
                        f"the listener has refused this end, or has no secret ({error})"
                    ) from None
                on_failure.pop_all()
        except (ucxx.exceptions.UCXError, PermissionError) as error:
            raise ConnectionError(f"cannot connect to {host}:{port}: {error}") from error
        return cls(endpoint, max_bytes=limit, reuse_buffer=reuse_buffer)

    @classmethod
    async def listen(
        cls,
        port: int,
        *,
        host: str | None = None,
        secret: str | bytes | None = None,
        consolidated: bool = True,
        max_bytes: int = MAX_BYTES,
        reuse_buffer: bool = False,
    ) -> Self:
        """A pipe to the first process that connects and is taken. Others are turned away.

        Without `host` and `secret`, it takes only connections to localhost.

        Args:
            port: The port to listen on.
            host: Take whoever connects to this address of the machine; with `"0.0.0.0"`, to any.
            secret: Take only a peer that gives `connect` the same, from wherever `host` allows.
            consolidated: Has no effect.
            max_bytes: The largest message to accept.
            reuse_buffer: See the class.
        """
        limit, gate, ucxx = checked_limit(max_bytes), Gate.of(host, secret), library("ucxx")
        first = asyncio.get_running_loop().create_future()

        async def accept(endpoint: Any) -> None:
            try:
                if not first.done():
                    await gate.check(endpoint)
                if first.done():
                    raise PermissionError("the pipe has its peer")
            except (ucxx.exceptions.UCXError, PermissionError) as reason:
                await _turn_away(endpoint, reason)
            else:
                first.set_result(endpoint)

        note_addresses()
        listener = ucxx.create_listener(accept, port)
        try:
            return cls(await first, listener=listener, max_bytes=limit, reuse_buffer=reuse_buffer)
        except BaseException:
            listener.close()
            raise

    async def _move(self, verb: str, frames: Iterable[Tensor]) -> None:
        endpoint, errors = self._endpoint, library("ucxx").exceptions
        for frame in frames:
            if self._endpoint is None:
                raise ConnectionError("the pipe is closed")
            try:
                await getattr(endpoint, verb)(frame.numpy())
            except errors.UCXMessageTruncatedError as error:
                raise MessageError(
                    f"the message {_WHERE} is refused: it is truncated, or has a part of another "
                    f"length than its header says ({error})"
                ) from None
            except errors.UCXError as error:
                raise ConnectionError(f"the pipe is closed: {error}") from error

    async def asend(self, td: Record) -> None:
        """Send a copy of a record. If this is cancelled, the message still goes, whole."""
        frames = encode(td).frames()

        async def send() -> None:
            async with self._sending:
                await self._move("send", frames)

        await asyncio.shield(send())

    def _allocate(self, plan: Plan, device: torch.device) -> Tensor:
        if self._wanted is not None:
            with explaining(_WHERE):  # before the last record is overwritten for nothing
                class_for(plan.root.get("class"), self._wanted, _WHERE)
        if not self._reuses or plan.arrangement.forms != self._forms:
            with torch.inference_mode(False):
                self._buffer = empty_buffer(plan.body_bytes)
                self._forms, self._tensors = plan.arrangement.forms, []
        torch.autograd.graph.increment_version(self._tensors)
        return self._buffer

    async def _take(self) -> Reception:
        reception, frames = Reception(_WHERE, self._limit, self._allocate), 0

        def counted() -> Iterable[Tensor]:
            nonlocal frames
            for frame in reception.frames():
                yield frame
                frames += 1

        try:
            await self._move("recv", counted())
        except Exception as error:
            if not reception.is_over:  # where the next message starts is not known
                await self.aclose()
            if reception.refusal is not None:
                raise reception.refusal from None
            if frames and isinstance(error, ConnectionError):
                raise MessageError(f"the message {_WHERE} is truncated: {error}") from None
            raise
        return reception

    async def _await_message(self, wanted: Any) -> Plan:
        """Wait until a message is in the buffer. Its receive outlives a call that is cancelled."""
        self._arriving = arriving = self._arriving or asyncio.ensure_future(self._take())
        self._wanted = wanted
        try:
            if not arriving.done():  # one that is may belong to a loop that has been closed
                await asyncio.wait([arriving])
        finally:
            self._wanted = None
        self._arriving = None
        if arriving.cancelled():  # UCXX still has its request, which would take the next frame
            await self.aclose()
            raise RuntimeError(
                "the pipe is closed, as an event loop ended during a receive; "
                "keep one loop running for calls that may be cancelled"
            )
        return arriving.result().plan

    def _view_tensors(self, plan: Plan) -> list[Tensor]:
        """The tensors of the message that is in the buffer."""
        if not self._tensors:
            with torch.inference_mode(False):
                self._tensors = plan.arrangement.views(self._buffer)
        if not self._reuses:
            tensors, self._tensors, self._buffer = self._tensors, [], empty_buffer(0)
            return tensors
        # New objects, as a user may set requires_grad on one, with the same version counters.
        tensors = [tensor.detach() for tensor in self._tensors]
        for at in plan.offsets:  # a record's clones share these, so they must never change
            tensors[at] = tensors[at].clone()
        return tensors

    @overload
    async def arecv(self, td: None = None, *, device: Device | None = None) -> _Arrival: ...
    @overload
    async def arecv(self, td: R, *, device: Device | None = None) -> R: ...
    async def arecv(self, td: Any = None, *, device: Device | None = None) -> Any:
        """The next record. If this is cancelled, the next call gets that record.

        It is written into `td` if it fits there, and is otherwise a new record.

        Args:
            td: A record to receive into, whose class the sender's must agree with.
            device: Where to move a new record.
        """
        if td is not None and not isinstance(td, Record):
            raise TypeError(f"td is a record to receive into, not a {type(td).__name__}")
        place = None if device is None else to_device(device)
        async with self._receiving:
            plan = await self._await_message(
                wanted := Record._classes.plain if td is None else td._kin
            )
            record = decode(plan, self._view_tensors(plan), wanted, _WHERE, None, td)
        if td is not None:
            with contextlib.suppress(ValidationError, LockedError):
                commit(overwriting(td, record, _WHERE))
                return td
        return record if place is None else record._move_tensors(place)

    async def aclose(self) -> None:
        """Close the connection, if it is open."""
        endpoint, listener = self._endpoint, self._listener
        self._endpoint = self._listener = None
        if endpoint is not None:
            await endpoint.close()
        if listener is not None:
            listener.close()

    def send(self, td: Record) -> None:
        """`asend`, outside an event loop."""
        _blocking(self.asend(td), "asend")

    @overload
    def recv(self, td: None = None, *, device: Device | None = None) -> _Arrival: ...
    @overload
    def recv(self, td: R, *, device: Device | None = None) -> R: ...
    def recv(self, td: Any = None, *, device: Device | None = None) -> Any:
        """`arecv`, outside an event loop."""
        return _blocking(self.arecv(td, device=device), "arecv")

    def close(self) -> None:
        """`aclose`, outside an event loop."""
        _blocking(self.aclose(), "aclose")

    async def __aiter__(self) -> AsyncIterator[_Arrival]:
        """The records that arrive, until the other end closes."""
        with contextlib.suppress(ConnectionError):
            while True:
                yield await self.arecv()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def checked_pipe(given: object) -> Pipe[Any]:
    """A user's pipe."""
    if not isinstance(given, Pipe):
        raise TypeError(f"expected a TensorDictPipe, not {type(given).__name__}")
    return given


async def _turn_away(endpoint: Any, reason: Exception) -> None:
    """Close a connection, and say why: in the log, and to the peer if it receives."""
    logging.getLogger("typedtd").warning("a pipe's listener has refused a peer: %s", reason)
    with contextlib.suppress(library("ucxx").exceptions.UCXError):
        for frame in failure(RuntimeError(f"the listener has refused this end: {reason}")).frames():
            await endpoint.send(frame.numpy())
    await endpoint.close()


def _blocking(call: Coroutine[Any, Any, _T], name: str) -> _T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        call.close()
        raise RuntimeError(f"this would block the running event loop; await {name}()")
    return asyncio.run(call)
