"""Giving a Ray dataset's rows to the user's code, as records."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, get_args

import pyarrow as pa
from ray.data import DataIterator, Dataset

from .._api.collection import TensorDict
from .._base.errors import ValidationError, mismatch
from .._leaves import describe
from .._record import Record
from .._schema import ValidationOptions
from .._schema.signatures import annotations_of, evaluated
from ._blocks import from_block, in_driver, in_worker, is_record_class, record_class, to_block

_R = TypeVar("_R", bound=Record)


def iter_batches(
    dataset: Dataset | DataIterator,
    cls: type[_R] = TensorDict,  # type: ignore[assignment]
    **options: Any,
) -> Iterator[_R]:
    """The rows of a Ray dataset, as records of a class.

    Args:
        dataset: Or one of its iterators, such as a Ray Train worker's shard.
        cls: Each batch is checked against it.
        options: For Ray's `iter_batches`, such as `batch_size`.
    """
    cls = record_class(cls, "cls")
    with in_driver():
        for table in dataset.iter_batches(batch_format="pyarrow", **options):
            yield from_block(cls, table)


def map_batches(
    dataset: Dataset,
    fn: Callable[..., Any],
    *,
    takes: type[Record] | None = None,
    returns: type[Record] | None = None,
    **options: Any,
) -> Dataset:
    """Call a function on batches of rows in Ray's workers, once the result is used.

    Args:
        dataset: Any Ray dataset whose columns fit.
        fn: It takes a record, and returns or yields records of any number of rows. Of a class
            with such a `__call__`, each actor makes one instance.
        takes: The class of its batches. By default, the annotation of its first parameter, or
            else `TensorDict`.
        returns: The class that its results must fit. By default, its return annotation.
        options: For Ray's `map_batches`, such as `batch_size`, `num_gpus` or `compute`.
    """
    step = _Step(
        record_class(takes or _annotated(fn, "takes"), "takes"),
        record_class(returns or _annotated(fn, "returns"), "returns"),
    )
    wrapper = _actor(fn, step) if isinstance(fn, type) else _task(fn, step)
    name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
    wrapper.__name__ = wrapper.__qualname__ = name  # Ray's plan and progress show it
    return dataset.map_batches(wrapper, batch_format="pyarrow", **options)


class _Step:
    """Turns a block into a function's argument, and its results into blocks."""

    def __init__(self, takes: Any, returns: Any) -> None:
        self._takes, self._returns = takes, returns

    def run(self, call: Callable[[Any], Any], table: pa.Table) -> Iterator[pa.Table]:
        """Ray hides the class of what a function raises, but not of what its generator does."""
        try:
            result = call(from_block(self._takes, table)) if table.num_rows else iter(())
        except ValidationError as error:
            return _raising(error)
        return self._blocks(result if isinstance(result, Iterator) else [result])

    def _blocks(self, results: Iterable[Any]) -> Iterator[pa.Table]:
        cls = self._returns
        with in_worker():
            for result in results:
                if not isinstance(result, Record):
                    raise mismatch(f"a {cls.__name__} from the function", describe(result))
                if cls._schema is not None:
                    result = cls._adopt(result, result._batch, ValidationOptions())
                if result._batch != (0,):
                    yield to_block(result)


def _raising(error: ValidationError) -> Iterator[pa.Table]:
    with in_worker():
        raise error
    yield


def _task(fn: Callable[..., Any], step: _Step) -> Any:
    def task(table: pa.Table, /, *args: Any, **kwargs: Any) -> Iterator[pa.Table]:
        return step.run(lambda batch: fn(batch, *args, **kwargs), table)

    return task


def _actor(cls: type, step: _Step) -> Any:
    class Actor:
        def __init__(self, /, *args: Any, **kwargs: Any) -> None:
            self._task = _task(cls(*args, **kwargs), step)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self._task(*args, **kwargs)

    return Actor


def _annotated(fn: Any, keyword: str) -> Any:
    """The record class in the annotation of a batch, or of the result."""
    fn = fn.func if isinstance(fn, functools.partial) else fn
    is_method = inspect.ismethod(fn) or not inspect.isfunction(fn)
    function = inspect.unwrap(fn if inspect.isroutine(fn) else fn.__call__)
    if not hasattr(function, "__code__"):
        return TensorDict
    name = "return" if keyword == "returns" else (*function.__code__.co_varnames, "", "")[is_method]
    try:
        hint = evaluated(annotations_of(function).get(name, Any), function.__globals__, {})
    except NameError as error:
        raise TypeError(f"{function.__qualname__}: {error}. Pass its class as {keyword}=") from None
    hints = [hint, *get_args(hint)[:1]]  # that of an iterator
    return next(filter(is_record_class, hints), TensorDict)
