"""Recording a call as a CUDA graph, and replaying it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import brief
from .._base.keys import NestedKey, Path, nest, to_path
from .._base.torch import tree_flatten, tree_map_only, tree_unflatten, version_of
from .._leaves import describe
from .._record import REMOVE, Record, to_device
from .._values import same_value
from ._access import IGNORED, Keys, has_unlisted_keys, overlaps, rebound, to_keys, vanished, write


class _Recording(NamedTuple):
    replay: Callable[[], None]
    structure: Any
    inputs: list[Any]
    """The leaves of the arguments. The graph reads these very tensors."""
    result: Any
    returned: int | str | None
    """Which argument the result is, if it is one."""
    changes: dict[int | str, dict[NestedKey, Any]]
    """What the call bound or removed in each argument that is a record."""
    written: list[int]
    """Which of the inputs the call writes into."""


class CudaGraphModule:
    """Runs a module or function a few times, records it as a CUDA graph, and then replays that.

    Arguments are tensors, records and containers of them. Once recorded, their structure, shapes,
    dtypes and other values are fixed. Results are copies, without gradients: to train, wrap the
    whole step. Keys that the call binds or deletes in a record, and writes into an argument's
    tensors, follow on every replay. Without a CUDA device, every call is an ordinary one.

    Args:
        module: What to run. It must not branch on values or wait for the device.
        warmup: How many calls run ordinarily, on a side stream, before the one that is recorded.
        in_keys: The keys that it reads of a first argument that is a record; by default its own.
        out_keys: The keys that it writes there; by default its own.
        device: By default that of the first CUDA tensor among its arguments or parameters; if it
            has no tensors, the current one.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        warmup: int = 2,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not callable(module):
            raise TypeError(f"expected a module or a function, not {brief(module)}")
        if type(warmup) is not int or warmup < 1:
            raise ValueError(f"warmup is a number of calls, 1 or more, not {brief(warmup)}")
        self.module: Callable[..., Any] = module
        self.warmup: int = warmup
        self.device: torch.device | None = None if device is None else to_device(device)
        self.counter: int = 0
        self._in_keys = _keys_of(module, in_keys, "in_keys")
        self._out_keys = _keys_of(module, out_keys, "out_keys")
        self._stream: Any = None
        self._deleted: dict[int | str, list[NestedKey]] = {}
        """What the last warm-up deleted, which covers the keys that the graph is not given."""
        self._recording: _Recording | None = None

    @property
    def in_keys(self) -> list[NestedKey]:
        """The keys that it reads, if they are known."""
        if self._in_keys is None:
            raise AttributeError("the module has no in_keys, and none were given")
        return self._in_keys

    @property
    def out_keys(self) -> list[NestedKey]:
        """The keys that it writes, if they are known."""
        if self._out_keys is None:
            raise AttributeError("the module has no out_keys, and none were given")
        return self._out_keys

    def state_dict(self) -> dict[str, Any]:
        """The module's; empty for a function."""
        module: Any = self.module
        return module.state_dict() if hasattr(module, "state_dict") else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any:
        """Load the module's state. Anything but an `nn.Module` is warmed up and recorded again."""
        module: Any = self.module
        if not hasattr(module, "load_state_dict"):
            if state_dict:
                raise ValueError(f"{brief(module)} has no state to load {brief(list(state_dict))}")
            return None
        result = module.load_state_dict(state_dict)
        if not isinstance(module, torch.nn.Module):  # it may have replaced its tensors
            self._recording, self.counter = None, 0
        return result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module, or replay it."""
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        if self._recording is None:
            if not self._has_graphs(given):
                return self.module(*args, **kwargs)
            if self.counter < self.warmup:
                held = {name: dict(v._walk()) for name, v in given.items() if isinstance(v, Record)}
                result = self._run_aside(lambda: self.module(*args, **kwargs))
                self._deleted = {name: vanished(given[name], old) for name, old in held.items()}
                self.counter += 1
                return result
        leaves, structure = tree_flatten(self._pick_inputs(given))
        if any([isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves]):
            raise ValueError("no gradient can reach the input of a CUDA graph. Detach it")
        if self._recording is None:
            self._recording = self._record(leaves, structure)
        return self._replay(self._recording, leaves, structure, given)

    def _pick_inputs(self, given: dict[int | str, Any]) -> dict[int | str, Any]:
        """Without the keys that are not read, which need no copying and may come and go."""
        inputs = {name: given[name] for name in sorted(given, key=str)}
        if isinstance(inputs.get(0), Record) and self._in_keys is not None:
            inputs[0] = _reduced(inputs[0], self._in_keys)
        if isinstance(inputs.get("tensordict_out"), Record):
            inputs["tensordict_out"] = _reduced(inputs["tensordict_out"], [])
        return inputs

    def _record(self, leaves: list[Any], structure: Any) -> _Recording:
        for leaf in leaves:
            if isinstance(leaf, Tensor) and leaf.device != self.device:
                raise ValueError(f"a graph on {self.device} cannot read a tensor on {leaf.device}")
        with torch.inference_mode(False):  # so that they count the writes to them
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        versions = {at: version_of(t) for at, t in enumerate(inputs) if isinstance(t, Tensor)}

        def call() -> Any:
            own = tree_unflatten(inputs, structure)
            records = {name: dict(v._walk()) for name, v in own.items() if isinstance(v, Record)}
            args = [own[at] for at in range(sum([isinstance(name, int) for name in own]))]
            result = self.module(*args, **{k: v for k, v in own.items() if isinstance(k, str)})
            changes = {
                name: self._find_changes(name, own[name], old) for name, old in records.items()
            }
            returned = next((name for name in records if own[name] is result), None)
            return None if returned is not None else result, returned, changes

        replay, (result, returned, changes) = self._capture(call)
        written = [at for at, version in versions.items() if version_of(inputs[at]) != version]
        return _Recording(replay, structure, inputs, result, returned, changes, written)

    def _find_changes(
        self, name: int | str, record: Any, before: dict[Any, Any]
    ) -> dict[NestedKey, Any]:
        keys, changes = self._out_keys, rebound(record, before)
        changes = {key: e for key, e in changes.items() if keys is None or overlaps(key, keys)}
        for key in [*self._deleted.get(name, ()), *vanished(record, before)]:
            if not (record._has(to_path(key)) or overlaps(key, changes)):
                changes[key] = REMOVE
        return changes

    def _replay(
        self, recording: _Recording, leaves: list[Any], structure: Any, given: dict[int | str, Any]
    ) -> Any:
        if structure != recording.structure:
            raise ValueError(
                f"the graph was recorded with arguments {recording.structure}, not {structure}"
            )
        pairs = list(zip(recording.inputs, leaves, strict=True))
        for recorded, leaf in pairs:
            _check_same(recorded, leaf)
        for recorded, leaf in pairs:
            if isinstance(leaf, Tensor):
                recorded.copy_(leaf)
        recording.replay()
        for at in recording.written:
            leaves[at].copy_(recording.inputs[at])
        result, changes = tree_map_only(
            Tensor, lambda tensor: tensor.detach().clone(), (recording.result, recording.changes)
        )
        for name, entries in changes.items():
            record = given[name]
            due = [(k, e) for k, e in entries.items() if e is not REMOVE or record._has(to_path(k))]
            write(record, due)
        return result if recording.returned is None else given[recording.returned]

    # All that needs a GPU

    def _has_graphs(self, given: Any) -> bool:
        if self.device is None and torch.cuda.is_available():
            tensors = [leaf for leaf in tree_flatten(given)[0] if isinstance(leaf, Tensor)]
            tensors += self.module.parameters() if isinstance(self.module, torch.nn.Module) else ()
            devices = [t.device for t in tensors if t.is_cuda] if tensors else [to_device("cuda")]
            self.device = devices[0] if devices else None
        return self.device is not None and self.device.type == "cuda"

    def _get_side_stream(self) -> Any:
        if self._stream is None:
            self._stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        return self._stream

    def _run_aside(self, call: Callable[[], Any]) -> Any:
        """Run on the side stream, in order with the caller's stream."""
        current, side = torch.cuda.current_stream(self.device), self._get_side_stream()
        side.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(side):
                return call()
        finally:
            current.wait_stream(side)

    def _capture(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record a call without running it. Replays run on the caller's stream of the device."""
        with torch.cuda.device(self.device):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._get_side_stream()):
                outcome = call()

        def replay() -> None:
            with torch.cuda.device(self.device):
                graph.replay()

        return replay, outcome


def _keys_of(module: Any, given: Keys | None, name: str) -> list[NestedKey] | None:
    if given is None and has_unlisted_keys(module):
        return None
    keys = getattr(module, name, None) if given is None else given
    return None if keys is None else [key for key in to_keys(keys, name) if key != IGNORED]


def _reduced(record: Any, keys: list[NestedKey]) -> Any:
    """A record with only some keys, and whatever else its class requires."""
    if record._schema is None:
        return record._keep_keys(keys, True, False)
    wanted = [record._stored_path(to_path(key)) for key in keys]
    return record._copy_replacing(nest([(path, REMOVE) for path in _spare(record, wanted)]))


def _spare(record: Any, wanted: list[Path]) -> list[Path]:
    fields = {} if record._schema is None else record._schema.fields
    spare: list[Path] = []
    for key, entry in record._data.items():
        rests = [path[1:] for path in wanted if path[0] == key]
        if not rests and (key not in fields or fields[key].optional):
            spare.append((key,))
        elif isinstance(entry, Record) and all(rests):
            spare += [(key, *path) for path in _spare(entry, rests)]
    return spare


def _check_same(recorded: Any, given: Any) -> None:
    if isinstance(recorded, Tensor) and isinstance(given, Tensor):
        if (recorded.shape, recorded.dtype) != (given.shape, given.dtype):
            raise ValueError(
                f"the graph was recorded with {describe(recorded)}, not {describe(given)}"
            )
    elif (
        isinstance(recorded, Tensor) or isinstance(given, Tensor) or not same_value(recorded, given)
    ):
        raise ValueError(
            f"the graph was recorded with {brief(recorded)}, not {brief(given)}. "
            "Pass what changes as a tensor"
        )
