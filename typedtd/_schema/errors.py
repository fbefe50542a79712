"""Errors that are also of the built-in class which tensordict raises for the same cause."""

from dataclasses import FrozenInstanceError

from .._base.errors import LockedError, SchemaError, ValidationError


class FieldNameError(SchemaError, AttributeError):
    """A field has a name that it cannot have."""


class OptionError(SchemaError, ValueError):
    """A class has an option that does not exist."""


class NoSuchFieldError(ValidationError, AttributeError):
    """An attribute that is not a field is assigned."""


class ReadOnlyError(AttributeError, RuntimeError):
    """An attribute that only the constructor takes is assigned."""


class FrozenError(LockedError, FrozenInstanceError):
    """A field of a frozen record is assigned."""
