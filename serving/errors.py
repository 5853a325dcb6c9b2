"""The plugin's errors. Each names the place, the cause, and a command to run."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.sources.destinations import free_destination
from gptqkit.serving.compatibility import LoadError, convert_with

# The flags of the conversions that errors recommend.
FOR_PLUGIN = "--for vllm+gptqkit"
WITHOUT_PLUGIN = "--for vllm --act-order dense"
TO_DENSE = "--to dense"


def tp_flag(tp_size: int) -> str:
    """The end of a conversion's flags that gives the TP size, if there are several ranks."""
    return f" --tp {tp_size}" if tp_size > 1 else ""


@dataclass(frozen=True)
class Errors:
    """Makes the errors about the checkpoint at `path`. vLLM tells the plugin that only after the settings."""

    path: str | None = None

    def refusal(self, place: str, cause: str, *conversions: str) -> LoadError:
        """A sound checkpoint cannot be served as it is. Each of `conversions` is the flags of one that helps."""
        if self.path is None:
            return LoadError(f"gptqkit: {place}: {cause} {convert_with(*conversions)}")
        free = free_destination(Path(self.path), is_local=os.path.exists(self.path))
        paths = shlex.join([self.path, str(free)])
        commands = " or ".join(f"`gptqkit convert {paths} {flags}`" for flags in conversions)
        return LoadError(f"gptqkit: {place}: {cause} Run {commands}, and serve {free}.")

    def damaged(self, place: str, cause: str) -> LoadError:
        """The checkpoint is not sound."""
        return LoadError(f"gptqkit: {place}: {cause} Run {self._validate} for the whole diagnosis.")

    def orders_disagree(self, module: str, other: str, tp_size: int) -> LoadError:
        cause = (
            f"The module's g_idx differs from that of {other}, but vLLM gives the two one input order."
            f" First see whether {self._validate} calls that damage."
        )
        return self.refusal(module, cause, f"{WITHOUT_PLUGIN} --ignore g-idx-invalid{tp_flag(tp_size)}")

    def unknown_keys(self, file: str, names: list[str]) -> LoadError:
        listed = ", ".join(f"`{name}`" for name in names)
        cause = (
            f"The plugin does not apply {listed}, which may change the model's function. Load the model with"
            " the library that quantized it, unless you know that there is no such effect."
        )
        return self.refusal(file, cause, f"{FOR_PLUGIN} --ignore quantization-key-lost")

    def surplus(self, tensor: str) -> LoadError:
        return self.damaged(tensor, "The checkpoint has this tensor twice, or the config has no place for one.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the first fault that a reader raises into an error of the plugin's."""
        try:
            yield
        except CheckpointError as error:
            fault = error.faults[0]
            # A fix that is a command still lacks its paths, which `validate` fills in.
            cause = f"{fault.message} {fault.fix}" if fault.fix and "`gptqkit " not in fault.fix else fault.message
            raise self.damaged(fault.tensor or fault.file or CONFIG, cause) from None

    @property
    def _validate(self) -> str:
        if self.path is None:
            return "gptqkit's `validate` command"
        return f"`gptqkit validate {shlex.quote(self.path)}`"
