"""Turn SRC into a folder: a local path, or a Hub id through huggingface-hub and its cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from gptqkit.formats.containers.weight_files import PICKLE_SUFFIXES, WEIGHT_SUFFIXES
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES
from gptqkit.formats.sources.folder import File, Folder, LocalFile, open_folder

Source: TypeAlias = str | os.PathLike[str]

REPO_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)


def resolve(source: Source, revision: str | None = None, headers_only: bool = False) -> Folder:
    """With `headers_only`, a Hub model's weights stay on the Hub and are read by range."""
    title, path = os.fspath(source), Path(source)
    if not title:
        raise CannotRunError("The source is an empty name.", "Give a checkpoint folder, a weights file or a Hub id.")
    if (
        not isinstance(source, str)
        or os.path.lexists(path)
        or not REPO_ID.fullmatch(title)
        or title.endswith(WEIGHT_SUFFIXES)
    ):
        return open_folder(path, title)
    with hub_errors(title):
        return _from_hub(title, revision, headers_only)


def is_remote(folder: Folder) -> bool:
    return folder.path is None


def _from_hub(repo: str, revision: str | None, headers_only: bool) -> Folder:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True)
    except Exception as error:
        if isinstance(error, HfHubHTTPError) or not _is_connection_failure(error):
            raise
        try:
            path = Path(hub.snapshot_download(repo, revision=revision, local_files_only=True))
        except LocalEntryNotFoundError:
            raise error from None
        return open_folder(path, repo, path.name)
    sizes = {sibling.rfilename: sibling.size for sibling in info.siblings or ()}
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in sizes)
    kinds = (".safetensors",) if has_safetensors else PICKLE_SUFFIXES
    wanted = [
        name for name in sizes if not name.endswith(WEIGHT_SUFFIXES) or (name.endswith(kinds) and "/" not in name)
    ]
    if headers_only:
        files: dict[str, File] = {name: HubFile(repo, str(info.sha), name, sizes[name]) for name in sorted(wanted)}
        return Folder(repo, files, revision=info.sha)
    unwanted = [re.sub(r"([*?\[])", r"[\1]", name) for name in sizes.keys() - set(wanted)]
    path = Path(hub.snapshot_download(repo, revision=revision, ignore_patterns=unwanted))
    return open_folder(path, repo, path.name)


class HubFile(File):
    """Small files go through the cache. Weights are read from it if they are there, and else by range."""

    def __init__(self, repo: str, commit: str, name: str, size: int | None) -> None:
        import huggingface_hub as hub

        if size is None:  # a mirror's listing may leave sizes out
            size = hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, revision=commit)).size
        if size is None:
            raise CannotRunError(f"The Hub gives no size for {name}.", "Download the model, and give its folder.")
        self.name, self.size = name, size
        self._repo, self._commit = repo, commit
        self._local: LocalFile | None = None
        self._start = b""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        import huggingface_hub as hub

        with hub_errors(self._repo):
            if self._local is None and not self._start:
                cached = hub.try_to_load_from_cache(self._repo, self.name, revision=self._commit)
                if not isinstance(cached, str) and self.name.endswith(".json"):
                    cached = hub.hf_hub_download(self._repo, self.name, revision=self._commit)
                self._local = LocalFile(Path(cached), self.name) if isinstance(cached, str) else None
            if self._local:
                self._local.read_into(offset, buffer)
            elif len(buffer):
                self._start = self._start or self._range(0, min(PROBE_BYTES, self.size))
                end = offset + len(buffer)
                buffer[:] = self._start[offset:end] if end <= len(self._start) else self._range(offset, len(buffer))

    def _range(self, offset: int, size: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self._repo, self.name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code >= 400:
                response.read()
                hub.hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file. Headers are at its start, so stop there.
            skip, data = 0 if response.status_code == 206 else offset, bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= skip + size:
                    return bytes(data[skip : skip + size])
        raise CannotRunError(f"The Hub sent only part of {self.name}.", "Try again.")


def _is_connection_failure(error: BaseException) -> bool:
    # Releases of huggingface-hub differ in their HTTP library, so its errors are known by name.
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint(
        {"TransportError", "ConnectionError", "OfflineModeIsEnabled", "LocalEntryNotFoundError"}
    )


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Say what the Hub's answer means for the user."""
    from huggingface_hub import errors

    login = "log in with `hf auth login`, or set HF_TOKEN."
    try:
        yield
    except errors.GatedRepoError:
        raise CannotRunError(f"{repo} is gated.", f"Accept its terms on the Hub, then {login}") from None
    except errors.RepositoryNotFoundError:
        message = f"{repo} was not found: it is no local path, and no Hub repository that you can see."
        raise CannotRunError(message, f"Check the name. If it is private, {login}") from None
    except errors.RevisionNotFoundError:
        raise CannotRunError(f"{repo} has no such revision.", "Check --revision.") from None
    except errors.HFValidationError as error:
        raise CannotRunError(f"{repo} is neither a local path nor a valid Hub id.", str(error)) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            raise CannotRunError(
                "The Hub is rate-limiting these requests (429).", f"Wait a few minutes, or {login}"
            ) from None
        fix = f"Check your token's rights, or {login}" if status in (401, 403) else "Try again later."
        raise CannotRunError(f"The Hub answered {status} for {repo}.", fix) from None
    except Exception as error:
        if not _is_connection_failure(error):
            raise
        offline = isinstance(error, errors.OfflineModeIsEnabled)
        cause = "offline mode is on" if offline else "the Hub cannot be reached"
        fix = "Unset HF_HUB_OFFLINE." if offline else "Check the connection and HF_ENDPOINT."
        raise CannotRunError(f"{repo} is no local path and is not in the cache, and {cause}.", fix) from None
