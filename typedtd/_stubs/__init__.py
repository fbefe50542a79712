"""`.pyi` files that give every checker a record's literal keys and keywords."""

from .module import HEADER, stub_of

__all__ = ["HEADER", "stub_of"]
