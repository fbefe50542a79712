"""Other libraries' containers and directories."""

from ..core import Core


class Interop(Core):
    """Each needs the library that it names."""

    __slots__ = ()
