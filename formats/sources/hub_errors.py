"""Say what a failure of huggingface-hub means for the user.

Here and in the other Hub modules, the library is imported on use: a local checkpoint should not wait for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from gptqkit.formats.faults import CannotRunError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."


def connection_failures() -> tuple[type[Exception], ...]:
    """The errors that mean that the Hub gave no answer, as in offline mode."""
    from huggingface_hub.errors import LocalEntryNotFoundError
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    return (httpx.TransportError, ConnectionError, LocalEntryNotFoundError)


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Turn the Hub's failures concerning `repo` into a CannotRunError with the next step."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CannotRunError(f"{repo} is gated.", f"Accept its terms on the Hub, then {_LOG_IN}") from None
    except errors.RepositoryNotFoundError:
        message = f"{repo} was not found: it is no local path, and no Hub repository that you can see."
        raise CannotRunError(message, f"Check the name. If it is private, {_LOG_IN}") from None
    except errors.RevisionNotFoundError:
        raise CannotRunError(f"{repo} has no such revision.", "Check --revision.") from None
    except errors.HFValidationError as error:
        raise CannotRunError(f"{repo} is neither a local path nor a valid Hub id.", str(error)) from None
    except errors.HfHubHTTPError as error:
        raise _refused(repo, error.response.status_code) from None
    except errors.OfflineModeIsEnabled:
        raise _out_of_reach(repo, "offline mode is on", "Unset HF_HUB_OFFLINE.") from None
    except connection_failures():
        raise _out_of_reach(repo, "the Hub cannot be reached", "Check the connection and HF_ENDPOINT.") from None


def _refused(repo: str, status: int) -> CannotRunError:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return CannotRunError("The Hub is rate-limiting these requests (429).", f"Wait a few minutes, or {_LOG_IN}")
    message = f"The Hub answered {status} for {repo}."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return CannotRunError(message, f"Check your token's rights, or {_LOG_IN}")
    return CannotRunError(message, "Try again later.")


def _out_of_reach(repo: str, reason: str, fix: str) -> CannotRunError:
    return CannotRunError(f"{repo} is no local path and is not in the cache, and {reason}.", fix)
