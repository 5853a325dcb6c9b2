"""The engines that can be asked themselves, and the lifetime of their processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from gptqkit.formats.layouts.base import Encoding
from gptqkit.validators.engines.loads import NOT_ASKED, Load

if TYPE_CHECKING:
    from gptqkit.validators.engines.profile import Profile


class DryLoader(Protocol):
    """An installed engine, running in a process of its own."""

    def load(self, profile: "Profile", planned: Encoding | None) -> Load:
        """Load the profile's checkpoint as it is stored, or else as it is planned."""

    def close(self) -> None:
        """End the process."""


def _start_vllm(python: str) -> DryLoader:
    from gptqkit.validators.engines.vllm.dry_load.loader import VllmDryLoader  # most commands need none of it

    return VllmDryLoader(python)


# By the engine's package. Each takes the Python that has it.
DRY_LOADERS: dict[str, Callable[[str], DryLoader]] = {"vllm": _start_vllm}
_running: ContextVar[dict[tuple[str, str], DryLoader]] = ContextVar("running dry loaders")


@contextmanager
def shared_dry_loaders() -> Iterator[None]:
    """Within this, an engine is started at most once, when it is first asked. It ends with the outermost block."""
    if _running.get(None) is not None:
        yield
        return
    loaders: dict[tuple[str, str], DryLoader] = {}
    token = _running.set(loaders)
    try:
        yield
    finally:
        _running.reset(token)
        for loader in loaders.values():
            loader.close()


def dry_load(profile: "Profile", planned: Encoding | None = None) -> Load:
    """Ask the engine of the profile's target, if that is installed and the user allows it."""
    python = profile.target.python
    if python is None:
        return NOT_ASKED
    key = (profile.package, python)
    with shared_dry_loaders():
        loaders = _running.get()
        if key not in loaders:
            loaders[key] = DRY_LOADERS[profile.package](python)
        return loaders[key].load(profile, planned)
