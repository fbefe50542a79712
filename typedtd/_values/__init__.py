"""Python values that are not tensors: checking, comparing and storing them."""

from .copying import copied, copied_each
from .equality import same_value
from .types import ANY, ValueType, value_type

__all__ = ["ANY", "ValueType", "copied", "copied_each", "same_value", "value_type"]
