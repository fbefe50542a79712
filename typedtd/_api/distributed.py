"""Records between processes: collectives, transfers, parallel modules, checkpoints and pipes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from typing_extensions import Self

from .._distributed import MAX_BYTES, OnDemand, hooks, registry  # noqa: F401 (the hooks install themselves)
from .._record import Device, Record, to_device

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, ReduceOp

    from .._distributed import pipe, reductions, transfers
    from .._distributed.pipe import Pipe
    from .._distributed.transfers import Work
else:  # so that `import typedtd` stays quick
    pipe, reductions, transfers = map(OnDemand, ["pipe", "reductions", "transfers"])


class DistributedMethods(Record):
    """A record travels as one buffer, with its class, and nothing is pickled.

    `src` and `dst` are global ranks, and `group` is by default the whole world. A collective that
    one rank cannot take part in, or on which ranks disagree, raises on every rank and writes
    nothing. A message of more than `max_bytes` is refused. `pseudo_rand` and `consolidated` have no
    effect, as a record takes one tag and is always one buffer.
    """

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        registry.register(cls)

    def broadcast(
        self,
        src: int,
        *,
        group: ProcessGroup | None = None,
        device: Device | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Self:
        """A copy of the record of `src`, on every rank.

        Of the other ranks' records only the class and the device count, so they may be empty.
        """
        place = self._device if device is None else device
        return transfers.broadcast(self, src, group, place, max_bytes)

    def all_gather(
        self, *, group: ProcessGroup | None = None, max_bytes: int = MAX_BYTES
    ) -> list[Self]:
        """A copy of each rank's record, in the order of the ranks. Their sizes may differ."""
        return transfers.all_gather(self, group, max_bytes)

    def scatter(
        self,
        src: int,
        tensordicts: Sequence[Record] | None = None,
        *,
        group: ProcessGroup | None = None,
        device: Device | None = None,
        max_bytes: int = MAX_BYTES,
    ) -> Self:
        """This rank's one of the records that `src` gives, as a record of this class."""
        place = self._device if device is None else device
        return transfers.scatter(self, src, tensordicts, group, place, max_bytes)

    def gather_and_stack(
        self, dst: int, group: ProcessGroup | None = None, *, max_bytes: int = MAX_BYTES
    ) -> Self | None:
        """Write the other ranks' records into the rows of that of `dst`, which is returned there.

        It has one row for each other rank. Those get None.
        """
        return transfers.gather_and_stack(self, dst, group, max_bytes)

    @overload
    def all_reduce(
        self,
        op: ReduceOp | ReduceOp.RedOpType | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: Literal[True],
        bucket_bytes: int | None = None,
    ) -> list[Work]: ...
    @overload
    def all_reduce(
        self,
        op: ReduceOp | ReduceOp.RedOpType | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: bool = False,
        bucket_bytes: int | None = None,
    ) -> list[Work] | None: ...
    def all_reduce(
        self,
        op: ReduceOp | ReduceOp.RedOpType | None = None,
        *,
        group: ProcessGroup | None = None,
        async_op: bool = False,
        bucket_bytes: int | None = None,
    ) -> list[Work] | None:
        """Reduce every tensor over the ranks, in place. Per-row objects stay each rank's own.

        Args:
            op: By default the sum, which for booleans is `or`.
            group: The process group.
            async_op: Return once the ranks have agreed. Waiting writes the results.
            bucket_bytes: The most to reduce in one call; by default, all of one dtype.
        """
        work = reductions.reduce(self, None, op, group, bucket_bytes, "all_reduce")
        return work._hand_over(async_op)

    def reduce(
        self,
        dst: int,
        op: ReduceOp | ReduceOp.RedOpType | None = None,
        async_op: bool = False,
        return_premature: bool = False,
        group: ProcessGroup | None = None,
        *,
        bucket_bytes: int | None = None,
    ) -> list[Work] | None:
        """`all_reduce`, into the record of `dst` alone. The others keep their values.

        It returns before it is over only with both `async_op` and `return_premature`.
        """
        work = reductions.reduce(self, dst, op, group, bucket_bytes, "reduce")
        return work._hand_over(async_op and return_premature)

    def send(
        self,
        dst: int | Pipe[Any] | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> None:
        """Send the record to a rank, or through a `TensorDictPipe`.

        `group_dst` is a rank within `group`.
        """
        if isinstance(dst, pipe.Pipe):
            dst.send(self)
        else:
            transfers.Link("dst", dst, group_dst, group, init_tag).send(self).wait()

    @overload
    def recv(self, src: Pipe[Any]) -> Self: ...
    @overload
    def recv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> int: ...
    def recv(
        self,
        src: int | Pipe[Any] | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> Any:
        """Write what a rank sends into this record, and give the tag; for a pipe, see `arecv`.

        Keys, dtypes and shapes must be equal. Metadata, per-row objects and the lengths of ragged
        rows become the sender's.
        """
        if isinstance(src, pipe.Pipe):
            return src.recv(self)
        link = transfers.Link("src", src, group_src, group, init_tag)
        link.receive_into(self, max_bytes, False).wait()
        return init_tag

    @overload
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: Literal[True],
        consolidated: bool = False,
    ) -> list[Work]: ...
    @overload
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: bool = False,
        consolidated: bool = False,
    ) -> list[Work] | None: ...
    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: bool = False,
        consolidated: bool = False,
    ) -> list[Work] | None:
        """`send`. With `return_early` it does not wait, and the record may be changed at once."""
        link = transfers.Link("dst", dst, group_dst, group, init_tag)
        return link.send(self)._hand_over(return_early)

    @overload
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: Literal[True],
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> list[Work]: ...
    @overload
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: bool = False,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> list[Work] | None: ...
    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: bool = False,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
        max_bytes: int = MAX_BYTES,
    ) -> list[Work] | None:
        """`recv`. With `return_premature` it does not wait, and waiting writes the record."""
        link = transfers.Link("src", src, group_src, group, init_tag)
        return link.receive_into(self, max_bytes, return_premature)._hand_over(return_premature)

    def init_remote(
        self,
        dst: int | None = None,
        group: ProcessGroup | None = None,
        device: Device | None = None,
        use_broadcast: bool = False,
    ) -> None:
        """Send the record to `from_remote_init`: on `dst`, or with `use_broadcast` on all others.

        `device` has no effect, as the group's backend decides where a message travels.
        """
        if use_broadcast:
            transfers.broadcast_own(self, group)
        elif dst is None:
            raise ValueError("give dst, or use_broadcast=True")
        else:
            transfers.Link("dst", dst, None, group, 0).send(self).wait()

    @classmethod
    def from_remote_init(
        cls,
        src: int,
        group: ProcessGroup | None = None,
        device: Device | None = None,
        use_broadcast: bool = False,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> Self:
        """A new record of what `init_remote`, or `send`, sends, whatever its size."""
        wanted: type[Self] = getattr(cls, "_dense_class", cls)
        if use_broadcast:
            return transfers.broadcast(wanted, src, group, device, max_bytes)
        place = None if device is None else to_device(device)
        return transfers.Link("src", src, None, group, 0).receive(wanted, place, max_bytes)

    async def asend(self, dst: Pipe[Any]) -> None:
        """Send the record through a `TensorDictPipe`."""
        await pipe.checked_pipe(dst).asend(self)

    async def arecv(self, src: Pipe[Any], *, device: Device | None = None) -> Self:
        """A pipe's next record: this one, written in place, if it fits, and else a new one."""
        return await pipe.checked_pipe(src).arecv(self, device=device)
