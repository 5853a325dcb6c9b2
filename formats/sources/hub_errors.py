"""Say what a failure of huggingface-hub means for the user.

Here and in the other Hub modules, the library is imported on use: a local checkpoint should not wait for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import NamedTuple

from gptqkit.formats.faults import CannotRunError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."


class Outage(NamedTuple):
    """Why the Hub gives no answer for now, as a clause, and what may help."""

    reason: str
    fix: str


OFFLINE = Outage("offline mode is on", "Unset HF_HUB_OFFLINE.")


def outage_behind(error: BaseException) -> Outage | None:
    """The outage that an error of the client stands for. A refusal, such as 401, 403 or 404, is an answer and none."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    error = _first_cause(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return OFFLINE
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return Outage("the Hub is rate-limiting these requests (429)", f"Wait a few minutes, or {_LOG_IN}")
        if status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return Outage(f"the Hub answers {status}", "Try again later.")
    elif isinstance(error, httpx.TimeoutException):
        return Outage("the Hub does not answer in time", "Check the connection and HF_ENDPOINT, or try again later.")
    elif isinstance(error, httpx.TransportError | ConnectionError | errors.LocalEntryNotFoundError):
        return Outage("the Hub cannot be reached", "Check the connection and HF_ENDPOINT.")
    return None


def _first_cause(error: BaseException) -> BaseException:
    """A download that fails says only that the cache lacks the file, and gives the Hub's failure as its cause."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, errors.HfHubHTTPError):
        return error.__cause__
    return error


@contextmanager
def hub_errors(repo: str, file: str | None = None) -> Iterator[None]:
    """Turn the Hub's failures concerning `repo`, or one `file` of it, into a CannotRunError with the next step."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CannotRunError(f"{repo} is gated.", f"Accept its terms on the Hub, then {_LOG_IN}") from None
    except errors.RepositoryNotFoundError:
        message = f"{repo} was not found: it is no local path, and no Hub repository that you can see."
        raise CannotRunError(message, f"Check the name. If it is private, {_LOG_IN}") from None
    except errors.RevisionNotFoundError:
        message = f"{repo} has no such revision."
        raise CannotRunError(message, "Give a branch, a tag or a commit of that repository.") from None
    except errors.HFValidationError as error:
        raise CannotRunError(f"{repo} is neither a local path nor a valid Hub id.", str(error)) from None
    except Exception as error:
        subject = f"{file} of {repo}" if file else repo
        if outage := outage_behind(error):
            raise CannotRunError(f"The request for {subject} failed: {outage.reason}.", outage.fix) from None
        cause = _first_cause(error)
        if isinstance(cause, errors.HfHubHTTPError):
            raise _refused(subject, cause.response.status_code) from None
        raise


def _refused(subject: str, status: int) -> CannotRunError:
    message = f"The Hub answered {status} for {subject}."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return CannotRunError(message, f"Check your token's rights, or {_LOG_IN}")
    return CannotRunError(message, "Check the name, and HF_ENDPOINT.")
