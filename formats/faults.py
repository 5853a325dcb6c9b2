"""What can go wrong: a fault in a checkpoint, or a command that cannot run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gptqkit.formats.rule import InEngines, Rule, Topic

FORMAT_UNSUPPORTED = Rule(
    "format-unsupported",
    "error",
    Topic.FILES,
    explanation=(
        "The checkpoint is not in a format that gptqkit reads: GPTQ v1 or v2 at 2, 3, 4 or 8 bits, AWQ-GEMM,"
        " weight-only compressed-tensors, a layout that gptqkit writes, or plain floats."
    ),
    why=(
        "Each quantization method stores its weights in its own way. To read one as if it were another would give"
        " wrong numbers, so gptqkit stops. The checkpoint may well be sound."
    ),
    example='In config.json, `quant_method` is "bitsandbytes".',
    fix="Export it from its producer as GPTQ.",
)
LIMIT_EXCEEDED = Rule(
    "limit-exceeded",
    "error",
    Topic.FILES,
    explanation="A file asks for more than any real model does. docs/limits.md lists the bounds.",
    why=(
        "A few bytes in a header or a config can ask for more memory or time than any machine has. gptqkit checks such"
        " numbers before it acts on them, so that a damaged or hostile file cannot hang it."
    ),
    example="In config.json, `num_hidden_layers` is 1000000000. The bound is 2,000.",
    fix="Treat the file as damaged or hostile, and fetch it again from a source you trust.",
)
CONFIG_INVALID = Rule(
    "config-invalid",
    "error",
    Topic.CONFIG,
    explanation="A config file cannot be parsed, or a setting has a value that means nothing.",
    why=(
        "The config tells a loader which model to build and how its weights are stored. If it cannot be read, the"
        " loader stops. This usually follows an edit by hand or an unfinished download."
    ),
    example='An edit leaves config.json without its closing brace, or sets `bits` to "four".',
    fix="Correct the file, or restore it from the source.",
)
SOURCE_CHANGED = Rule(
    "source-changed",
    "error",
    Topic.FILES,
    explanation="A file changed while it was being read, so the result describes no one version of it.",
    why=(
        "gptqkit reads a checkpoint a piece at a time. If a file is rewritten meanwhile, the early pieces come from"
        " one version and the late ones from another, and neither a pass nor a failure could be trusted."
    ),
    example="A validation starts while the quantizer is still saving its last shard.",
    fix="Wait for the download or save to finish, and run again.",
    in_engines=InEngines.NO_EFFECT,
)
CANNOT_RUN = Rule(
    "cannot-run",
    "error",
    Topic.CONVERSION,
    explanation="The command could not run, and says nothing about the checkpoint. The exit code is 2.",
    why=(
        "Exit code 1 means that something is wrong with the checkpoint, and 2 that the command could not do its work."
        " Keeping them apart lets a script tell a bad model from a mistyped flag, a full disk or a network failure."
    ),
    example="The path given to `validate` does not exist.",
    fix="The message gives the cause.",
)


@dataclass(frozen=True)
class Fault:
    """One defect of a checkpoint, under the rule that explains it."""

    rule: Rule
    message: str
    file: str | None = None
    tensor: str | None = None
    fix: str | None = None
    # Something could not be read or written, so no --select or --ignore can pass over it.
    fatal: bool = False
    # The tensors are sound and have one reading, so writing a new config or index cures it.
    config_only: bool = False
    # Which of the rule's causes this is, where it has several. A report joins many faults of one cause.
    cause: str = ""
    # The values that the message quotes, by name, so that nothing has to parse its words.
    data: Mapping[str, object] = field(default_factory=dict, compare=False)

    @property
    def is_error(self) -> bool:
        return self.rule.severity == "error"


def errors_among(faults: Iterable[Fault]) -> list[Fault]:
    return [fault for fault in faults if fault.is_error]


class CheckpointError(Exception):
    """Faults that stop the work in hand."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__("; ".join(fault.message for fault in faults))
        self.faults = faults


def unreadable(
    rule: Rule,
    message: str,
    file: str | None = None,
    tensor: str | None = None,
    fix: str | None = None,
    *,
    cause: str = "",
    data: Mapping[str, object] | None = None,
) -> CheckpointError:
    """The error to raise for one fatal fault."""
    return CheckpointError(Fault(rule, message, file, tensor, fix, fatal=True, cause=cause, data=data or {}))


class CannotRunError(Exception):
    """The command could not run: a bad argument, a missing path, a full disk. The CLI exits 2."""

    def __init__(self, message: str, fix: str, file: str | None = None) -> None:
        super().__init__(f"{message} {fix}")
        self.message = message
        self.fix = fix
        self.file = file
