"""What a record class declares, and the checks that follow from it."""

from .annotations import parse_field
from .audit import audit
from .constraints import Finite, OneHot
from .conventions import BareTensorSpec
from .markers import (
    UNSET,
    Fill,
    Options,
    Unbatched,
    field,
    fill,
    is_validator,
    migration,
    validator,
)
from .model import Field, Schema, nested_schema, spec_of
from .objects import MetaSpec, RecordSpec, RowsSpec
from .parsing import to_columns
from .spec import Scope, Spec, ValidationOptions
from .strided import StridedSpec
from .tensors import RaggedSpec, TensorSpec, UnbatchedSpec

__all__ = [
    "UNSET",
    "BareTensorSpec",
    "Field",
    "Fill",
    "Finite",
    "MetaSpec",
    "OneHot",
    "Options",
    "RaggedSpec",
    "RecordSpec",
    "RowsSpec",
    "Schema",
    "Scope",
    "Spec",
    "StridedSpec",
    "TensorSpec",
    "Unbatched",
    "UnbatchedSpec",
    "ValidationOptions",
    "audit",
    "field",
    "fill",
    "is_validator",
    "migration",
    "nested_schema",
    "parse_field",
    "spec_of",
    "to_columns",
    "validator",
]
