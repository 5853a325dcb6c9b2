"""A commit on the Hub as a folder, whose files are fetched only when they are read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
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
from gptqkit.formats.sources.hub_errors import hub_errors
from gptqkit.formats.sources.hub_requests import fetch_range
from gptqkit.formats.sources.weight_names import is_unused_weights


def list_commit(repo: str, commit: str, sizes: Mapping[str, int | None]) -> Folder:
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


def files_to_download(listed: Folder) -> set[str]:
    """The names of all but the weights that no command reads."""
    return {name for name in listed.files if not is_unused_weights(name, listed.files)}


def open_snapshot(repo: str, snapshot: str) -> Folder:
    """The files that the cache holds of one commit."""
    path = Path(snapshot)
    # The cache names each snapshot after its commit.
    return open_folder(path, title=repo, revision=path.name)


def with_listing(snapshot: Folder, listed: Folder) -> Folder:
    """The snapshot, with the files that stayed on the Hub. They are listed so that a conversion can name them."""
    return replace(snapshot, files=dict(sorted((listed.files | snapshot.files).items())), unlisted=listed.unlisted)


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
        with hub_errors(self._repo, self.name):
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

        size = hub.get_hf_file_metadata(self._url, retry_on_errors=True).size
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
        received = fetch_range(self._url, start, end)
        if received is None:
            message = f"The Hub sent only part of {self.name} of {self._repo}, however often it was asked."
            raise CannotRunError(message, "Check the connection, and try again.")
        return received
