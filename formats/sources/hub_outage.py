"""Open a model from the Hub's cache while the Hub gives no answer, but only if all of it is there."""

import logging
from dataclasses import replace
from typing import NamedTuple

from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.file_choice import choose_files
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault
from gptqkit.formats.file_names import is_document, is_tool_file
from gptqkit.formats.rule import Rule, Topic
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.hub_errors import OFFLINE, Outage
from gptqkit.formats.sources.hub_listing import files_to_download, list_commit, open_snapshot, with_listing

HUB_CACHE_USED = Rule(
    "hub-cache-used",
    "info",
    Topic.FILES,
    explanation="The Hub gave no answer, so the model was read from this machine's cache.",
    fix="Run the command again when the Hub answers, to check the revision that it holds then.",
    why="A branch may have moved since the download, so the result holds only for the commit that the message names.",
    example="The Hub answers 503 during a nightly job, and the job checks the commit that it downloaded a day before.",
)

_MOST_NAMED = 3


class Cached(NamedTuple):
    """What the cache holds of a revision."""

    folder: Folder
    missing: list[str]  # what the model needs besides
    # Older clients, and downloads of single files, do not record which files the commit has.
    has_listing: bool


def find_cached(repo: str, revision: str | None) -> Cached | None:
    """What earlier downloads left of this revision, if any did. The Hub is not asked."""
    import huggingface_hub as hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    try:
        # The client would take the weights that are never downloaded for missing ones.
        path = hub.snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns="*")
    except LocalEntryNotFoundError:
        return None
    snapshot = open_snapshot(repo, path)
    commit = str(snapshot.revision)
    try:
        tree = hub.get_cached_repo_tree(repo, revision=commit)
    except CachedRepoTreeNotFoundError:
        return Cached(snapshot, _evidently_missing(snapshot), has_listing=False)
    listed = list_commit(repo, commit, {file.path: file.size for file in tree})
    absent = files_to_download(listed) - snapshot.files.keys()
    # Engines download no card or licence, and the model is whole without them.
    missing = sorted(name for name in absent if not is_document(name) and not is_tool_file(name))
    return Cached(with_listing(snapshot, listed), missing, has_listing=True)


def _evidently_missing(snapshot: Folder) -> list[str]:
    """What the cached files themselves show to be missing."""
    missing = [] if CONFIG in snapshot.files else [CONFIG]
    try:
        choice = choose_files(snapshot, base_name=None)
    except CheckpointError:
        return [*missing, "the weights"]
    missing += [str(fault.file) for fault in choice.faults if fault.fatal]
    if len(choice.names) > 1 and choice.index is None:
        missing.append("the index of the shards")
    return missing


def open_in_outage(repo: str, cached: Cached | None, outage: Outage) -> Folder:
    """The cached model, with a note that says so. Raises CannotRunError unless the cache holds all of it."""
    if cached is None:
        raise CannotRunError(f"{repo} is no local path and is not in the cache, and {outage.reason}.", outage.fix)
    commit = cached.folder.revision
    if cached.missing:
        message = (
            f"The cache holds only part of {repo} at revision {commit}, and {outage.reason}."
            f" The cache lacks {_first_few(cached.missing)}."
        )
        raise CannotRunError(message, outage.fix)
    if outage is OFFLINE:
        return cached.folder  # the user asked for the cache

    message = f"{repo} was read from the cache, at revision {commit}, because {outage.reason}."
    if not cached.has_listing:
        message += " The cache has the config and the weights, but no list of that revision's other files."
    # Not every command reports on the files of each model that it opens.
    logging.getLogger("gptqkit").warning("Using the cached revision %s of %s.", commit, repo)
    return replace(cached.folder, notes=(Fault(HUB_CACHE_USED, message, data={"revision": commit}),))


def _first_few(names: list[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown} and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else shown
