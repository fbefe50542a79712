"""A function's annotations, as the forms of its arguments and of its result."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, get_type_hints

from .._base.errors import Fault, SchemaError, ValidationError, under
from .._base.shapes import is_name
from .annotations import BadDeclaration
from .arguments import EachForm, Form, RecordForm, Shaped, Sizes, form_of

_ABSENT = object()
RESULT = "return"


class Signature:
    """Its annotations are read on first need, as they may name what is defined later."""

    def __init__(self, function: Callable[..., Any], names: Mapping[str, Any]) -> None:
        self.function = inspect.unwrap(function)
        self.name = f"{self.function.__qualname__.rpartition('<locals>.')[2]}()"
        self.parameters = signature_of(self.function).parameters
        self._names = names
        """Those of the scope that defines the function, if that is not its module."""
        self.hints: dict[str, Any] = {}
        self.forms: dict[str, Form] = {}
        self.result: Form | None = None
        self.is_ready = False
        self._plan: list[tuple[Any, Any, Form]] = []
        self._spread: list[tuple[Any, Any, Form]] = []
        self._read(is_early=True)

    def prepare(self) -> None:
        """Read the annotations. Raises a `SchemaError` for one that is declared wrongly."""
        if self.is_ready:
            return
        self._read(is_early=False)
        parts = [part for form in self.forms.values() for part in form.parts()]
        names = {str(d) for p in parts if isinstance(p, Shaped) for d in p.dims or () if is_name(d)}
        for part in parts:
            if isinstance(part, RecordForm):
                part.link(names)
        self._plan = [
            (at if p.kind <= p.POSITIONAL_OR_KEYWORD else None, name, self.forms[name])
            for at, (name, p) in enumerate(self.parameters.items())
            if name in self.forms and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self._spread = [
            (at if p.kind is p.VAR_POSITIONAL else None, name, EachForm(self.forms[name], object))
            for at, (name, p) in enumerate(self.parameters.items())
            if name in self.forms and p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        self.result, self._names, self.is_ready = self.forms.get(RESULT), {}, True

    def _read(self, is_early: bool) -> None:
        for name, annotation in annotations_of(self.function).items():
            try:
                self.hints[name] = evaluated(annotation, self.function.__globals__, self._names)
                form = form_of(self.hints[name])
            except BadDeclaration as error:
                raise SchemaError(f"{self.name}, `{name}`: {error}") from None
            except NameError as error:  # a type that only checkers import declares nothing
                if not is_early and "Annotated" in str(annotation):
                    raise SchemaError(
                        f"{self.name}, `{name}`: {error}. Import it outside `if TYPE_CHECKING`"
                    ) from None
            else:
                if form is not None:
                    form.optional |= getattr(self.parameters.get(name), "default", 0) is None
                    self.forms[name] = form

    def check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sizes:
        """The sizes that a call's arguments bind. One error lists every fault."""
        sizes: Sizes = {}
        found: list[Fault] = []
        for at, name, form in self._plan:
            value = args[at] if at is not None and at < len(args) else kwargs.get(name, _ABSENT)
            if value is not _ABSENT and (faults := form.faults(value, sizes)):
                found += under(name, faults)
        for at, name, form in self._spread:
            rest = {key: value for key, value in kwargs.items() if key not in self.parameters}
            found += under(name, form.faults(rest if at is None else args[at:], sizes) or ())
        if found:
            raise ValidationError(found, f"the arguments of {self.name}")
        return sizes

    def check_result(self, result: Any, sizes: Sizes) -> Any:
        """The result, if it fits."""
        if self.result is not None and (faults := self.result.faults(result, sizes)):
            raise ValidationError(faults, f"the result of {self.name}")
        return result


def signature_of(function: Any) -> inspect.Signature:
    """`inspect.signature`, also where an annotation names what is not yet defined."""
    options: Any = {"annotation_format": 3} if sys.version_info >= (3, 14) else {}  # FORWARDREF
    return inspect.signature(function, **options)


def annotations_of(function: Any) -> dict[str, Any]:
    """A function's annotations, of which some may be text."""
    try:
        return dict(function.__annotations__)
    except NameError:  # from Python 3.14, they are evaluated here
        import annotationlib  # type: ignore[import-not-found]

        return annotationlib.get_annotations(function, format=annotationlib.Format.STRING)  # type: ignore[no-any-return]


def evaluated(annotation: Any, module: dict[str, Any], names: Mapping[str, Any]) -> Any:
    """An annotation without text in place of types."""
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, module, dict(names), include_extras=True)["hint"]
