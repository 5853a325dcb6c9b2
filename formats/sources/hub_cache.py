"""Recognise the Hub's cache, where only huggingface-hub may write: its files are shared by links among revisions."""

import os
from pathlib import Path

_REPOSITORY_PREFIXES = ("models--", "datasets--", "spaces--")


def is_in_hub_cache(path: Path) -> bool:
    """Whether the path, or what it links to, lies in this user's cache or in any folder of a cache's shape."""
    caches = _configured_caches()
    for place in (path.parent.resolve(), path.resolve()):
        if any(place.is_relative_to(cache) for cache in caches):
            return True
        if any(_is_cached_repository(folder) for folder in (place, *place.parents)):
            return True
    return False


def _configured_caches() -> list[Path]:
    """Every cache that the environment names. The library gives only the one that it used when it was imported."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    places = (f"{home}/hub", os.environ.get("HF_HUB_CACHE"), os.environ.get("HUGGINGFACE_HUB_CACHE"))
    return [Path(os.path.expandvars(place)).expanduser().resolve() for place in places if place]


def _is_cached_repository(folder: Path) -> bool:
    return folder.name.startswith(_REPOSITORY_PREFIXES) and (folder / "snapshots").is_dir()
