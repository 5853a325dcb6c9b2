"""TRANSITIONAL: these names are now in resolve.py."""

from gptqkit.formats.sources.resolve import Source, is_remote, resolve

__all__ = ["Source", "is_remote", "resolve"]
