"""The decorators `checked` and `example`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from .._base.torch import is_compiling, run_while_tracing
from .signatures import Signature, annotations_of, signature_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def checked(function: _Function) -> _Function:
    """Check a function's tensors and records at each call, and mark it for `typedtd dryrun`.

    `Annotated[Step, "envs time"]` declares a record's batch dimensions, and
    `Annotated[Tensor, torch.float32, "envs time"]` a tensor's whole shape. A name has one size in
    all arguments, in the fields of those that are records, and in the result. No values are read.

    Raises:
        SchemaError: For an annotation that is declared wrongly.
        ValidationError: From a call whose arguments or result do not fit.
    """
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_wrap(function.__func__, sys._getframe(1)))
    if not inspect.isfunction(inspect.unwrap(function)):
        raise TypeError(
            f"@checked takes a function or a method, not a {type(function).__name__}. "
            "Put it straight above the `def`"
        )
    return _wrap(function, sys._getframe(1))  # type: ignore[no-any-return]


def _wrap(function: Any, frame: Any) -> Any:
    # Only the names that are spelled are kept, or the function would hold its whole scope alive.
    texts = [str(hint) for hint in annotations_of(inspect.unwrap(function)).values()]
    spelled = set(re.findall(r"\w+", " ".join(texts)))
    scope = {} if frame.f_locals is frame.f_globals else frame.f_locals
    signature = Signature(function, {k: v for k, v in scope.items() if k in spelled})
    prepare: Any = run_while_tracing(lambda: signature.prepare())

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not signature.is_ready:
            prepare()
        sizes = signature.check_arguments(args, kwargs)
        return signature.check_result(function(*args, **kwargs), sizes)

    async def call_later(*args: Any, **kwargs: Any) -> Any:
        signature.prepare()
        sizes = signature.check_arguments(args, kwargs)
        return signature.check_result(await function(*args, **kwargs), sizes)

    wrapper: Any = call_later if inspect.iscoroutinefunction(function) else call
    # Dynamo counts recompilations for each code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"checked_{signature.function.__name__}")
    functools.update_wrapper(wrapper, function)
    wrapper.__signature__ = signature_of(function)  # `getfullargspec` does not follow a wrapper
    wrapper._typedtd_signature = signature
    return wrapper


@overload
def example(function: _Function, /) -> _Function: ...
@overload
def example(*names: str) -> Callable[[_Function], _Function]: ...
def example(*names: Any) -> Any:
    """Mark a function that makes an argument for `typedtd dryrun`. Nothing else calls it.

    Bare, it serves `self` and every parameter of the class that it is annotated to return. Given
    names, it serves the parameters of those names. Its own parameters are made up in turn, and an
    `int` with the name of a dimension gets that dimension's size.
    """

    def mark(function: Any, served: tuple[str, ...]) -> Any:
        plain = getattr(function, "__func__", function)
        if not (served or "return" in annotations_of(plain)):
            raise TypeError(
                f"the example {plain.__name__} serves nothing. Annotate what it returns, "
                'or name its parameters, as in @example("model")'
            )
        plain._typedtd_serves = served
        return function

    if len(names) == 1 and not isinstance(names[0], str):
        return mark(names[0], ())
    return functools.partial(mark, served=names)
