"""Read a model on the Hub through huggingface-hub, with its cache, login, retries and offline mode."""

import glob
from typing import TYPE_CHECKING

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.hub_errors import hub_errors, outage_behind
from gptqkit.formats.sources.hub_listing import files_to_download, list_commit, open_snapshot, with_listing
from gptqkit.formats.sources.hub_outage import find_cached, open_in_outage
from gptqkit.formats.sources.hub_requests import RETRIES, model_info, wait_for_tree

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

# Enough that one bad answer does not bring an older revision out of the cache, and too few to keep anyone waiting.
_RETRIES_IF_CACHED = 2
_DOWNLOAD_ATTEMPTS = 3


def open_repository(repo: str, revision: str | None, headers_only: bool) -> Folder:
    """Download a model into the cache and open it there. With `headers_only`, list it and download nothing yet."""
    with hub_errors(repo):
        cached = find_cached(repo, revision)
        try:
            info = model_info(repo, revision, _RETRIES_IF_CACHED if cached and not cached.missing else RETRIES)
        except Exception as error:
            if outage := outage_behind(error):
                return open_in_outage(repo, cached, outage)
            raise
        return _list(repo, info) if headers_only else _download(repo, revision, info)


def _list(repo: str, info: "ModelInfo") -> Folder:
    return list_commit(repo, str(info.sha), {sibling.rfilename: sibling.size for sibling in info.siblings or ()})


def _download(repo: str, revision: str | None, info: "ModelInfo") -> Folder:
    """Fill the cache with the listed commit.

    The client lists the revision again, without retries. If that fails, it raises or gives whatever the cache holds.
    """
    for _ in range(_DOWNLOAD_ATTEMPTS - 1):
        try:
            if folder := _download_once(repo, revision, info):
                return folder
        except Exception as error:
            if not outage_behind(error):
                raise
        wait_for_tree(repo, str(info.sha))
        info = model_info(repo, revision)
    if folder := _download_once(repo, revision, info):
        return folder
    raise CannotRunError(f"The Hub lists commit {info.sha} of {repo}, but did not send its files.", "Try again later.")


def _download_once(repo: str, revision: str | None, info: "ModelInfo") -> Folder | None:
    """The listed commit in the cache, or None if the client gave another commit or only part of this one."""
    import huggingface_hub as hub

    listed = _list(repo, info)
    wanted = files_to_download(listed)
    patterns = [glob.escape(sibling.rfilename) for sibling in info.siblings or () if sibling.rfilename not in wanted]
    snapshot = open_snapshot(repo, hub.snapshot_download(repo, revision=revision, ignore_patterns=patterns))
    if snapshot.revision != listed.revision or not wanted <= snapshot.files.keys():
        return None
    return with_listing(snapshot, listed)
