"""The release, which saves and exports record."""

__version__ = "0.2.0"
