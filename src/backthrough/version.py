"""The version, where the build and every part can read it."""

__version__ = "0.3.0"
