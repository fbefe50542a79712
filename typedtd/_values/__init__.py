"""Python values that are not tensors: checking, comparing and storing them."""

from .equality import same_value
from .types import ANY, ValueType, value_type

__all__ = ["ANY", "ValueType", "same_value", "value_type"]
