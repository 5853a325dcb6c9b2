"""Tell an error that vLLM would raise on a real GPU from one that only a dry load meets."""

import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

_LONGEST_MESSAGE = 400
# A package or a file that is not here, or a limit of this machine.
_OWN_TYPES = (ImportError, OSError, MemoryError, RecursionError)
# Code that stands in for the GPU, or that needs a real one.
_OWN_PLACES = (
    str(Path(__file__).parent),
    *("/torch/cuda/", "/torch/accelerator/", "/torch/distributed/", "/triton/", "/unittest/"),
    *("/vllm/platforms/", "/vllm/v1/attention/", "/vllm/third_party/", "/vllm/tokenizers/"),
    *("/vllm/distributed/parallel_state", "/vllm/distributed/device_communicators/"),
)
_OWN_WORDS = re.compile(
    r"trust.remote.code|failed to be inspected|skip_tokenizer_init|\bmeta\b|Mock\b|_OpNamespace|DryPlatform|_Idle"
    r"|'NoneType' object is not callable|out of memory|allocate memory|pinned memory|is not installed|pip install"
    r"|dummy base class",
    re.IGNORECASE,
)
# The reasons of the kernels that decline a layer speak of packages too.
_NO_KERNEL = "Failed to find a kernel"


class CopyError(RuntimeError):
    """A copy between shapes that do not fit. A real device raises it, and the meta device does not."""


def is_own_fault(error: BaseException) -> bool:
    """Whether the error, or one that led to it, shows a limit of the dry load."""
    if isinstance(error, CopyError) or _NO_KERNEL in str(error):
        return False
    for link in _chain(error):
        if isinstance(link, _OWN_TYPES) or _OWN_WORDS.search(str(link)):
            return True
        frames = traceback.extract_tb(link.__traceback__)
        if frames and _is_own_place(frames[-1]):
            return True
    return False


def _is_own_place(frame: traceback.FrameSummary) -> bool:
    # Every tensor operation passes through our ledger, so an error there is torch's.
    if frame.name == "__torch_dispatch__":
        return False
    return any(place in frame.filename for place in _OWN_PLACES)


def is_deliberate(error: BaseException) -> bool:
    """Whether the error is a check's verdict on a value, and not code that tripped."""
    return any(isinstance(link, ValueError) or "Validation" in type(link).__name__ for link in _chain(error))


def describe(error: BaseException) -> str:
    """The error on one line, with the last place in vLLM that it passed."""
    message = " ".join(str(error).split())
    # pydantic wraps the message of a check in a dump of its input.
    if wrapped := re.search(r"(?:Value error|Assertion failed), (.*?) \[type=", message):
        message = wrapped[1]
    if len(message) > _LONGEST_MESSAGE:
        message = message[:_LONGEST_MESSAGE] + "..."
    frames = traceback.extract_tb(error.__traceback__)
    in_vllm = [frame for frame in frames if frame.filename.startswith(_vllm_folders())]
    described = type(error).__name__
    if in_vllm:
        described += f" at {Path(in_vllm[-1].filename).name}:{in_vllm[-1].lineno}"
        message = message or in_vllm[-1].line or ""
    return f"{described}: {message.rstrip('.')}"


def _vllm_folders() -> tuple[str, ...]:
    """Where vLLM's code lies. Nowhere, if it could not be imported."""
    return tuple(getattr(sys.modules.get("vllm"), "__path__", ()))


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    while link is not None:
        yield link
        link = link.__cause__
