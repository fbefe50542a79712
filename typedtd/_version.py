"""The release."""

__version__: str = "0.1.0"
