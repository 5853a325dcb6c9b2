"""Ask the Hub for a listing or a range, waiting out its troubles with huggingface-hub's own backoff."""

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import quote

from gptqkit.formats.faults import CannotRunError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

# As many as the client's own downloads make.
RETRIES = 5


def model_info(repo: str, revision: str | None = None, retries: int = RETRIES) -> "ModelInfo":
    """A revision's commit and its files, with their sizes. The client's own call gives up at the first failure."""
    import huggingface_hub as hub

    route = "" if revision is None else f"/revision/{quote(revision, safe='')}"
    response = _ask_api(repo, f"{route}?blobs=true", retries)
    try:
        return hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]
    except (ValueError, TypeError, KeyError):
        message = f"{hub.constants.ENDPOINT} answered with something other than a listing of {repo}."
        raise CannotRunError(message, "Check HF_ENDPOINT, and any proxy in between.") from None


def wait_for_tree(repo: str, commit: str) -> None:
    """Return once the Hub lists this commit's tree, which `snapshot_download` asks for only once."""
    _ask_api(repo, f"/tree/{commit}", RETRIES)


def _ask_api(repo: str, route: str, retries: int) -> "httpx.Response":
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers, http_backoff, validate_repo_id  # type: ignore[attr-defined]

    validate_repo_id(repo)
    response = http_backoff(
        "GET",
        f"{hub.constants.ENDPOINT}/api/models/{repo}{route}",
        headers=build_hf_headers(),
        timeout=hub.constants.HF_HUB_ETAG_TIMEOUT,
        follow_redirects=True,
        max_retries=retries,
        # A mistyped path looks like a Hub id, so a machine with no network must hear of it at once.
        retry_on_exceptions=_dropped_connections(),
    )
    hub.hf_raise_for_status(response)
    return response


def fetch_range(url: str, start: int, end: int) -> bytes | None:
    """The bytes from `start` up to `end`, or None if every answer broke off before them."""
    for _ in range(1 + RETRIES):
        received = b"".join(_stream_range(url, start, end))
        if len(received) == end - start:
            return received
    return None


def _stream_range(url: str, start: int, end: int) -> Iterator[bytes]:
    """As much of the range as one answer brings. The client's backoff covers only the time until an answer begins."""
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        if response.is_error:
            response.read()  # the error quotes the body
            hub.hf_raise_for_status(response)
        # A mirror may ignore the range and send the whole file. Headers are at its start, so stop there.
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        with suppress(*_dropped_connections()):
            for chunk in response.iter_bytes():
                yield chunk[max(start - position, 0) : end - position]
                position += len(chunk)
                if position >= end:
                    return


def _dropped_connections() -> tuple[type[Exception], ...]:
    """The errors of a connection that was made, and then broke or fell silent."""
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    return (httpx.ReadError, httpx.WriteError, httpx.ReadTimeout, httpx.RemoteProtocolError)
