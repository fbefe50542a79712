"""The mypy plugin: `plugins = ["typedtd.mypy"]`. It says nothing when it is unsure."""

from ._plugin import plugin

__all__ = ["plugin"]
