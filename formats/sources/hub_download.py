"""Read a model on the Hub through huggingface-hub, with its cache, login, retries and offline mode."""

import glob
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES
from gptqkit.formats.sources.folder import (
    File,
    Folder,
    LocalFile,
    Unlisted,
    is_private_folder,
    is_tool_folder,
    open_folder,
)
from gptqkit.formats.sources.hub_errors import connection_failures, hub_errors
from gptqkit.formats.sources.weight_names import is_unused_weights


def open_repository(repo: str, revision: str | None, headers_only: bool) -> Folder:
    """Download a model into the cache and open it there. With `headers_only`, list it and download nothing yet."""
    import huggingface_hub as hub

    with hub_errors(repo):
        try:
            info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True)
        except connection_failures():
            cached = _open_cached(repo, revision)
            if cached is None:
                raise
            return cached

        sizes = {sibling.rfilename: sibling.size for sibling in info.siblings or ()}
        listed = _list_repository(repo, str(info.sha), sizes)
        if headers_only:
            return listed
        # What no command reads stays on the Hub. It is still listed, so that a conversion can name it.
        unused = {name: file for name, file in listed.files.items() if is_unused_weights(name, sizes)}
        in_private_folders = sizes.keys() - listed.files.keys()
        patterns = [glob.escape(name) for name in (*unused, *in_private_folders)]
        snapshot = _open_snapshot(repo, hub.snapshot_download(repo, revision=revision, ignore_patterns=patterns))
        return replace(snapshot, files=dict(sorted((unused | snapshot.files).items())), unlisted=listed.unlisted)


def _list_repository(repo: str, commit: str, sizes: Mapping[str, int | None]) -> Folder:
    """A commit's files, listed as the same folder on disk would be."""
    files: dict[str, File] = {}
    unlisted = {}
    for name, size in sorted(sizes.items()):
        from_the_top = reversed(PurePosixPath(name).parents)
        private = next((folder for folder in from_the_top if is_private_folder(folder.name)), None)
        if private is None:
            files[name] = HubFile(repo, commit, name, size)
        elif not is_tool_folder(private.name):
            unlisted[str(private)] = Unlisted.HIDDEN_FOLDER
    return Folder(repo, files, revision=commit, unlisted=unlisted)


def _open_cached(repo: str, revision: str | None) -> Folder | None:
    """What an earlier run downloaded, if any did."""
    import huggingface_hub as hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        snapshot = hub.snapshot_download(repo, revision=revision, local_files_only=True)
    except LocalEntryNotFoundError:
        return None
    return _open_snapshot(repo, snapshot)


def _open_snapshot(repo: str, snapshot: str) -> Folder:
    path = Path(snapshot)
    # The cache names each snapshot after its commit.
    return open_folder(path, title=repo, revision=path.name)


class HubFile(File):
    """A file of one commit. JSON goes through the cache. Others are read from it if there, and else by range."""

    def __init__(self, repo: str, commit: str, name: str, size: int | None) -> None:
        self.name = name
        self._repo = repo
        self._commit = commit
        # A mirror's listing may leave sizes out.
        self.size = self._ask_size() if size is None else size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        with hub_errors(self._repo):
            if self._cached is not None:
                self._cached.read_into(offset, buffer)
            elif not buffer:
                return
            elif end <= PROBE_BYTES:
                buffer[:] = self._head[offset:end]
            else:
                buffer[:] = self._fetch_range(offset, end)

    @property
    def _url(self) -> str:
        import huggingface_hub as hub

        return hub.hf_hub_url(self._repo, self.name, revision=self._commit)

    def _ask_size(self) -> int:
        import huggingface_hub as hub

        size = hub.get_hf_file_metadata(self._url).size
        if size is None:
            raise CannotRunError(f"The Hub gives no size for {self.name}.", "Download the model, and give its folder.")
        return size

    @cached_property
    def _cached(self) -> LocalFile | None:
        """The cache's copy. A JSON file is always read whole, so it is downloaded."""
        import huggingface_hub as hub

        path = hub.try_to_load_from_cache(self._repo, self.name, revision=self._commit)
        if isinstance(path, str):
            return LocalFile(Path(path), self.name)
        if self.name.endswith(".json"):
            return LocalFile(Path(hub.hf_hub_download(self._repo, self.name, revision=self._commit)), self.name)
        return None

    @cached_property
    def _head(self) -> bytes:
        """The first bytes, which several checks read."""
        return self._fetch_range(0, min(PROBE_BYTES, self.size))

    def _fetch_range(self, start: int, end: int) -> bytes:
        """Download the bytes from `start` up to `end`."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self._url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.is_error:
                response.read()  # the error quotes the body
                hub.hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file. Headers are at its start, so stop there.
            sent_from = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            received = bytearray()
            for chunk in response.iter_bytes():
                received += chunk
                if sent_from + len(received) >= end:
                    return bytes(received[start - sent_from : end - sent_from])
        raise CannotRunError(f"The Hub sent only part of {self.name}.", "Try again.")
