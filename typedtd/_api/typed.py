"""The base class of typed records."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar, overload

import torch
from typing_extensions import Self

from .._base import kernel
from .._base.errors import Fault, mismatch, under
from .._base.keys import Patch, nest
from .._leaves import Shape, Tree, describe, run
from .._record import (
    REMOVE,
    BatchSize,
    Device,
    Record,
    as_tree,
    entries_of,
    new,
    to_batch,
    to_device,
    traits_of,
)
from .._schema import Schema, Scope, ValidationOptions, to_columns
from .._schema.batching import batch_of_lists, check_metadata
from .._schema.errors import NoSuchFieldError, ReadOnlyError
from .._schema.model import path_of
from .._schema.spec import STRICT
from .._storage.buffers import zeroed
from .._storage.packed import Layout, checked_layout, pack
from .._storage.views import Live
from .._typed.builder import RecordMeta
from .._typed.codegen import present
from .._typed.instances import instance_of, values_of
from .._typed.migrations import needs_migration, upgraded
from .._typed.pydantic_field import core_schema
from .collection import TensorCollection
from .composites import LazyStackedTensorDict
from .conversion import Framing

if TYPE_CHECKING:
    from .._storage.foreign import ForeignContainer

    class _BatchSizeField:
        def __get__(self, record: object, owner: object = None, /) -> torch.Size: ...
        def __set__(self, record: object, value: BatchSize | None, /) -> None: ...

    class _DeviceField:
        def __get__(self, record: object, owner: object = None, /) -> torch.device | None: ...
        def __set__(self, record: object, value: Device | None, /) -> None: ...

    class _NamesField:
        def __get__(self, record: object, owner: object = None, /) -> list[str | None]: ...
        def __set__(self, record: object, value: Sequence[str | None] | None, /) -> None: ...


_T = TypeVar("_T")


class _Frame(Protocol):
    """A `pandas.DataFrame`."""

    @property
    def columns(self) -> Any: ...


class _ArrowStream(Protocol):
    """A `pyarrow.Table`, a polars frame, or the like."""

    def __arrow_c_stream__(self) -> object: ...


class _HubDataset(Protocol):
    """A Hugging Face `Dataset`."""

    def with_format(self, type: str, /) -> Any: ...


_PARSING = ValidationOptions(converting=True, scanning=True)


class _Typed(TensorCollection):
    """What a schema adds to a record."""

    __slots__ = ()

    _schema: ClassVar[Schema] = Schema("TypedTensorDict", [])
    __required_keys__: ClassVar[frozenset[str]]
    __optional_keys__: ClassVar[frozenset[str]]
    __expected_keys__: ClassVar[frozenset[str]]
    __typedtd_plan__: ClassVar[Any]
    _lenient: ClassVar[bool] = False
    _setters: ClassVar[dict[str, Callable[[Any, Any], None]]]

    if TYPE_CHECKING:
        # To checkers, these three are arguments of every constructor. See TypedTensorDict.
        batch_size: Any
        device: Any
        names: Any
    else:

        @TensorCollection.device.setter
        def device(self, device):  # checkers cannot refuse this, as the constructor takes it
            raise ReadOnlyError("a record's device cannot be assigned; use to(device)")

        def __setattr__(self, name, value):
            setter = self._setters.get(name)
            if setter is not None:
                setter(self, value)
            elif name not in self._schema.fields and hasattr(type(self), name):
                object.__setattr__(self, name, value)
            else:
                raise NoSuchFieldError(self._no_attribute(name), type(self).__name__)

    @classmethod
    def _no_attribute(cls, name: str) -> list[Fault]:
        if field := cls._schema.fields.get(name):
            hint = f"Assign to the attribute {field.name!r}"
            return [Fault((name,), "an attribute's name", "a stored key", hint)]
        return under(name, cls._schema.unknown(name).errors)

    # Making records

    def _initialize(
        self, values: dict[str, Any], batch_size: Any, device: Any, names: Any, source: Any = None
    ) -> None:
        """The constructor, for whatever its generated code does not take."""
        schema, values = self._schema, present(values)
        lock = "lock" not in schema.fields and values.pop("lock", False)
        if "non_blocking" not in schema.fields:
            values.pop("non_blocking", None)
        if source is not None:
            if not isinstance(source, Mapping):
                raise TypeError(f"{schema.name}() takes only a mapping as a positional argument")
            if batch_size is None and isinstance(source, Record):
                batch_size = source._batch
            given = entries_of(source)
            if twice := [name for name in values if name in given]:
                raise TypeError(f"{schema.name}() got two values for {twice[0]!r}")
            values = {**given, **values}
        self._fill(values, batch_size, schema.validation)
        self._finish(device, names, lock, ())

    def _construct(
        self,
        values: dict[str, Any],
        batch_size: Any,
        device: Any,
        names: Any,
        validation: ValidationOptions | None = None,
    ) -> None:
        self._fill(present(values), batch_size, validation or self._schema.validation)
        self._finish(device, names, False, ())

    def _fill(self, values: dict[str, Any], batch_size: Any, validation: ValidationOptions) -> None:
        batch = self._schema.infer_batch(values) if batch_size is None else to_batch(batch_size)
        self._data = self._admit(values, batch, validation)
        self._batch = batch
        self._traits = None

    def _finish(self, device: Any, names: Any, lock: Any, arguments: Sequence[Any] | None) -> None:
        """`arguments` are those of `__post_init__`, which None leaves out."""
        if device is not None or names is not None:
            self._place(device, names)
        if arguments is not None and hasattr(self, "__post_init__"):
            self._run_hook(*arguments)
        if lock:
            self._lock()

    def _run_hook(self: Any, *arguments: Any) -> None:
        if not (self._schema.lenient and self._schema.frozen):
            self.__post_init__(*arguments)
            return
        self._change_traits(thawed=True)
        try:
            self.__post_init__(*arguments)
        finally:
            self._change_traits(thawed=False)

    @classmethod
    def _admit(
        cls, values: Mapping[str, Any], batch: Shape, validation: ValidationOptions = STRICT
    ) -> dict[str, Any]:
        return cls._schema.admit(cls._schema.stored(values), Scope(batch, validation))

    @classmethod
    def _build_checked(
        cls,
        values: dict[str, Any],
        batch_size: Any,
        device: Any,
        names: Any,
        validation: ValidationOptions,
    ) -> Self:
        record = object.__new__(cls)
        record._construct(values, batch_size, device, names, validation)
        return record

    @classmethod
    def _adopt(cls, value: Any, batch: Shape, validation: ValidationOptions) -> Self:
        if isinstance(value, cls):
            if type(value) is not cls and not value._schema.extends(cls._schema):
                # As its own class it could later take values that this one refuses.
                tree = Tree(value._data, batch, value._names, undeclared=value._data)
                return cls._restore_tree(tree, batch, validation)
            if validation.scanning:
                value._check(ValidationOptions(scanning=True, verdicts=validation.verdicts))
            return value._untie()
        if isinstance(value, Tree):
            return cls._restore_tree(value, batch, validation)
        if not isinstance(value, Record):
            return cls._build_checked(entries_of(value), batch, None, None, validation)
        if validation.live:
            return cls._view(value)
        if isinstance(value, vars(cls).get("_origin", ())):  # `Box(...)` for a field of `Box[int]`
            return cls._restore_tree(Tree(value._data, batch, value._names), batch, validation)
        if value._schema is not None and not validation.converting:
            raise mismatch(cls.__name__, describe(value))
        return cls._build_checked(dict(value._data), batch, value._device, value._names, validation)

    @classmethod
    def _restore_tree(cls, tree: Tree, batch: Shape, validation: ValidationOptions) -> Self:
        """A record that was constructed before, perhaps by an earlier version of its class."""
        schema = cls._schema
        if tree.version > schema.version:
            expected = f"version {schema.version} of {schema.name}, or an earlier one"
            raise mismatch(expected, f"version {tree.version}", "Update the class")
        if needs_migration(schema, tree):
            tree = upgraded(schema, tree, batch)
        values = schema.stored(tree._data, earlier=True)
        for key in tree.undeclared:
            if isinstance(values.get(key), Tree) and key not in schema.fields:
                values[key] = cls._infer(values[key], batch)
        unset = [schema.earlier.get(key, key) for key in tree.unset]
        entries = schema.admit(
            values, Scope(batch, validation), undeclared=tree.undeclared, unset=unset
        )
        return new(cls, entries, batch, traits_of(tree.names, None))

    @classmethod
    def _view(cls, source: Any) -> Self:
        return new(cls, Live(source, cls), source._batch, source._derived_traits())

    @classmethod
    def from_dict(
        cls,
        input_dict: Mapping[Any, Any] | Record,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        auto_batch_size: bool = False,
        batch_dims: int | None = None,
        check: bool = True,
    ) -> Self:
        """A record from nested mappings, as `TensorDict.from_dict` makes one.

        `check` has no effect: a typed record is always checked.
        """
        framing: Framing = {"batch_size": batch_size, "device": device, "names": names}
        framing |= {"auto_batch_size": auto_batch_size, "batch_dims": batch_dims}
        return cls._from(input_dict, framing)

    @classmethod
    def from_tensordict(
        cls, td: TensorCollection | ForeignContainer, *, check: bool = True
    ) -> Self:
        """A checked, zero-copy view of another record. A change to either shows in both.

        The other may also be one of the tensordict library's containers, or a tensorclass.

        Keys that this class does not declare ride along unchecked. Defaults for fields that the
        record lacks are added to it, and a field that it holds under another of its names is
        renamed to the stored one.

        `check` has no effect: a typed record is always checked. Declare `| None` the fields that
        are to be assigned later.
        """
        return cls._view_any(td)

    @classmethod
    def _view_any(cls, tensordict: Any) -> Self:
        if isinstance(tensordict, TensorCollection):
            return cls._view_checked(tensordict)
        from .._storage.foreign import is_foreign, viewed

        if is_foreign(tensordict):
            return cls._view_checked(viewed(tensordict, cls._schema))
        raise TypeError(
            f"expected a typedtd record or a tensordict, not {describe(tensordict)}; "
            "see from_dict()"
        )

    @classmethod
    def _view_checked(cls, tensordict: Any) -> Self:
        if isinstance(tensordict, LazyStackedTensorDict):
            return tensordict._rebuild_around([cls._view_checked(m) for m in tensordict._members])  # type: ignore[return-value]
        tree = as_tree(tensordict, with_undeclared=True)
        checked = cls._restore_tree(tree, tensordict._batch, ValidationOptions(live=True))
        run(tensordict._bind(_additions(tensordict, checked)))
        return cls._view(tensordict)

    @classmethod
    def parse(
        cls,
        data: Mapping[Any, Any]
        | Sequence[Any]
        | TensorCollection
        | _Frame
        | _ArrowStream
        | _HubDataset,
        /,
        *,
        batch_size: BatchSize | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        **values: Any,
    ) -> Self:
        """Convert loose data, then validate it.

        A floating field rounds to its precision, and no number changes otherwise: 0.7 for an
        integer and 300 for `uint8` are errors. Other values are converted by pydantic.

        Args:
            data: A mapping of lists, arrays and tensors, rows of dicts in (nested) lists, or a
                table: a pandas frame, a Hugging Face dataset or its batch, or anything with
                `__arrow_c_stream__`. The dotted names of columns are nested keys.
            batch_size: By default, what the rows or the fields' declared ranks imply.
            device: Where to move the tensors.
            names: A name, or None, for each batch dimension.
            values: More fields, such as the metadata that rows do not repeat.
        """
        return cls._parse_loose(data, batch_size, device, names, values, may_be_batch=True)

    @classmethod
    def _parse_loose(
        cls,
        data: Any,
        batch_size: Any,
        device: Any,
        names: Any,
        values: dict[str, Any],
        may_be_batch: bool = False,
    ) -> Self:
        """`may_be_batch`: a dict may be a dataset's batch, which repeats metadata in each row."""
        given: dict[str, Any]
        schema = cls._schema
        if type(data) is dict:
            pass
        elif type(data).__name__ == "DataFrame" and type(data).__module__.startswith("pandas"):
            data = _rows_of(data)
        elif hasattr(type(data), "__arrow_c_stream__") or hasattr(type(data), "with_format"):
            return cls._parse_table(data, batch_size, device, names, values)
        if isinstance(data, (list, tuple)):
            given, batch = to_columns(data, cls._schema)
            if 0 in batch:
                given = {k: v for k, v in given.items() if k not in cls._schema.stored(values)}
            batch_size = batch if batch_size is None else batch_size
        else:
            given = entries_of(data)
            if batch_size is None and isinstance(data, Record):
                batch_size = data._batch
        if not given.keys() <= cls._schema.fields.keys():
            given = nest([(path_of(cls._schema, key), value) for key, value in given.items()])
        values = nest([*given.items(), *values.items()])
        is_open = batch_size is None and not schema.lenient and schema.ranked.isdisjoint(values)
        if is_open and schema.implied_batch(values) is None:
            batch_size = batch_of_lists(schema, values)
        record = cls._build_checked(values, batch_size, device, names, _PARSING)
        if may_be_batch:
            check_metadata(schema, given, record._batch)
        return record._validate_deeply()

    @classmethod
    def _parse_table(
        cls, table: Any, batch_size: Any, device: Any, names: Any, values: dict[str, Any]
    ) -> Self:
        from .._io import exchange

        def build(columns: dict[str, Any], batch: Shape) -> Any:
            if batch == (0,):
                columns = {k: v for k, v in columns.items() if k not in cls._schema.stored(values)}
            size = batch if batch_size is None else batch_size
            return cls._parse_loose(columns, size, device, names, values)

        return exchange.parse(cls, table, build)  # type: ignore[no-any-return]

    @classmethod
    def from_instance(cls, instance: object, *, batch_size: BatchSize | None = None) -> Self:
        """A record of the values of a dataclass, TypedDict, NamedTuple or pydantic model."""
        return cls._build_checked(values_of(instance, cls._schema), batch_size, None, None, STRICT)

    @overload
    def to_instance(self, cls: None = None) -> Any: ...
    @overload
    def to_instance(self, cls: type[_T]) -> _T: ...
    def to_instance(self, cls: type[Any] | None = None) -> Any:
        """An instance of such a class; by default, of the one that this class was derived from."""
        source = cls or getattr(self, "_source", None)
        if source is None:
            raise TypeError(f"{type(self).__name__} was not derived; pass the class to convert to")
        return instance_of(self, source)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema(cls, handler)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> Any:
        return {**handler(schema["json_schema_input_schema"]), "title": cls.__name__}

    @classmethod
    def zeros(
        cls,
        batch_size: BatchSize = (),
        *,
        dims: Mapping[Any, Any] | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        layout: Layout = "fields",
        **values: Any,
    ) -> Self:
        """A record whose required tensors are zeros. Values are not scanned.

        Fields with defaults take them, and optional ones stay unset.

        Args:
            batch_size: The batch size.
            dims: The sizes of named dimensions that `values` do not bind. Those of a nested
                record go under nested keys. A ragged one takes a length, or one for each row.
            device: Where to make the tensors.
            names: A name, or None, for each batch dimension.
            layout: "rows" gives packed rows, as `consolidate` does.
            values: Fields to use as given. A per-row field repeats what is not a list, and a
                nested record takes a dict of such values.
        """
        if checked_layout(layout) == "fields":
            return cls._draw_record("zeros", batch_size, dims, device, names, values)
        # A hook may write to the zeros. Without one, they need no memory before they are packed.
        draw: Any = "zeros" if hasattr(cls, "__post_init__") else "expanded zeros"
        return pack(cls._draw_record(draw, batch_size, dims, device, names, values), zeroed)  # type: ignore[no-any-return]

    @classmethod
    def rand(
        cls,
        batch_size: BatchSize = (),
        *,
        dims: Mapping[Any, Any] | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        **values: Any,
    ) -> Self:
        """Like `zeros`, with uniform random values that satisfy each field's constraints.

        Where bounds leave a side open, floats span 1 and integers 100. `torch.manual_seed` makes
        it repeatable. Fields with `fill` are random too.
        """
        return cls._draw_record("rand", batch_size, dims, device, names, values)

    @classmethod
    def _draw_record(
        cls,
        draw: Literal["zeros", "expanded zeros", "rand"],
        batch_size: Any,
        dims: Any,
        device: Any,
        names: Any,
        values: Any,
    ) -> Self:
        place = None if device is None else to_device(device)
        scanning = None if draw == "rand" else False
        validation = ValidationOptions(
            draw=draw, scanning=scanning, dims=nest((dims or {}).items()), device=place
        )
        return cls._build_checked(values, batch_size, device, names, validation)

    @property
    def untyped(self) -> TensorCollection:
        """This record, as a type whose keys no checker knows: for keys that are computed."""
        return self

    @property
    def dims(self) -> dict[str, int]:
        """The size of each of this class's named dimensions; of ragged ones, in a single row."""
        scope = Scope(self._batch)
        named = [key for key, field in self._schema.fields.items() if field.spec.dim_names]
        self._schema.bind_dimensions(self._data, named, scope)
        return {
            name.lstrip("~"): int(size.lengths()) if name[0] == "~" else size
            for name, size in scope.dims.items()
            if name[0] != "~" or not self._batch
        }


kernel.bind_records(_Typed)


class TypedTensorDict(_Typed, metaclass=RecordMeta):
    """A record whose class declares its fields, and which always fits them.

    Subclass it, and annotate each field. The constructor takes the fields by keyword, with
    `batch_size`, `device`, `names` and `lock`, or takes one mapping of them. `batch_size` may be
    left out when a field's declared rank settles it. `non_blocking` has no effect.

    The class options `frozen`, `shadow`, `check_values` and `version` are keywords of the class
    statement, and are inherited.
    """

    if TYPE_CHECKING:
        batch_size: _BatchSizeField = _BatchSizeField()
        device: _DeviceField = _DeviceField()
        names: _NamesField = _NamesField()


def _rows_of(frame: Any) -> list[dict[str, Any]]:
    """A frame's rows as dicts. Its index counts if it has a name."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    paths = [tuple(str(name).split(".")) for name in frame.columns]
    return [nest(zip(paths, row, strict=True)) for row in frame.itertuples(index=False, name=None)]


def _additions(source: Record, checked: Record) -> dict[str, Any]:
    """The defaults and stored names that checking gave, as a write to the source."""
    added: dict[str, Any] = {key: REMOVE for key in source._data if key not in checked._data}
    for key, entry in checked._data.items():
        if key not in source._data:
            added[key] = entry
        elif isinstance(entry, Record) and (inner := _additions(source._data[key], entry)):
            added[key] = Patch(inner)
    return added
