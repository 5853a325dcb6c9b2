"""The plugin's errors. Each names the place, the cause, and a command to run."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gptqkit.formats.config import CONFIG
from gptqkit.formats.faults import CheckpointError
from gptqkit.serving.compatibility import LoadError

# The flags of the conversions that errors recommend.
FOR_PLUGIN = "--for vllm+gptqkit"
WITHOUT_PLUGIN = "--for vllm --act-order dense"
TO_DENSE = "--to dense"


def tp_flag(tp_size: int) -> str:
    """The end of a conversion's flags that gives the TP size, if there are several ranks."""
    return f" --tp {tp_size}" if tp_size > 1 else ""


@dataclass(frozen=True)
class Errors:
    """Makes the errors about the checkpoint at `path`."""

    path: str = "SRC"

    def refusal(self, place: str, cause: str, *conversions: str) -> LoadError:
        """A sound checkpoint cannot be served as it is. Each of `conversions` is the flags of one that helps."""
        commands = " or ".join(self._command("convert", f"DST {flags}") for flags in conversions)
        return LoadError(f"gptqkit: {place}: {cause} Run {commands}, and serve DST.")

    def damaged(self, place: str, cause: str) -> LoadError:
        """The checkpoint is not sound."""
        return LoadError(f"gptqkit: {place}: {cause} Run {self._command('validate')} for the whole diagnosis.")

    def orders_disagree(self, module: str, other: str, tp_size: int) -> LoadError:
        cause = (
            f"Its g_idx differs from that of {other}, and vLLM joins the two into a layer with one input order."
            f" First see whether {self._command('validate')} calls that damage."
        )
        return self.refusal(module, cause, f"{WITHOUT_PLUGIN} --ignore g-idx-invalid{tp_flag(tp_size)}")

    def unknown_keys(self, file: str, names: list[str]) -> LoadError:
        listed = ", ".join(f"`{name}`" for name in names)
        cause = (
            f"The plugin does not apply {listed}, which may change the model's function. Load it with the library"
            " that quantized it, unless you know that there is no such effect."
        )
        return self.refusal(file, cause, f"{FOR_PLUGIN} --ignore quantization-key-lost")

    def surplus(self, tensor: str) -> LoadError:
        return self.damaged(tensor, "The checkpoint has this tensor twice, or its config gives it no place.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn the first fault that a reader raises into an error of the plugin's."""
        try:
            yield
        except CheckpointError as error:
            fault = error.faults[0]
            cause = f"{fault.message} {fault.fix}" if fault.fix else fault.message
            raise self.damaged(fault.tensor or fault.file or CONFIG, cause) from None

    def _command(self, verb: str, arguments: str = "") -> str:
        command = f"gptqkit {verb} {shlex.quote(self.path)} {arguments}"
        return f"`{command.rstrip()}`"
