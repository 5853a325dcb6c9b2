"""A rule is a kind of fault: its name, what it means, and how each command treats it.

Each rule is a constant beside the code that raises it, so a misspelt one fails on import.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, TypeAlias

Severity: TypeAlias = Literal["error", "warning", "info"]

# Fixes that many rules share.
FIX_BY_RELABELLING = "`gptqkit convert SRC DST --to gptq` writes a copy whose config and index match its tensors."
FIX_FOR_ENGINE = "`gptqkit convert SRC DST --for vllm` writes an equal copy for vLLM. `--for` takes other engines too."
FIX_BY_FETCHING = (
    "Download or copy the checkpoint again. If it is the same, quantize again: the values cannot be recovered."
)


class Topic(Enum):
    """The headings of docs/rules.md, in order."""

    FILES = "Files"
    CONFIG = "Config"
    PACKED_VALUES = "Packed values"
    ARCHITECTURE = "Architecture"
    CONVERSION = "Conversion and proof"
    ADAPTERS = "LoRA adapters"
    ENGINES = "Engines (with --for)"
    PROBE = "Running the model (probe)"
    PUBLISHING = "Publishing (upload)"


class InEngines(Enum):
    """What any engine does with a checkpoint that has this error.

    A fault that is `config_only` is left to each engine's profile, since engines read different parts of a config.
    """

    REFUSED = auto()
    REFUSED_EVEN_IF_CONFIG_ONLY = auto()
    MISREAD = auto()  # it loads without a word, and answers wrongly
    NO_EFFECT = auto()


class Cure(Enum):
    """Which conversions leave a warning behind, so that they need not repeat it."""

    NONE = auto()
    ANY_CONVERSION = auto()
    CONVERSION_FOR_AN_ENGINE = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """One kind of fault. Its name is public: reports print it, and --select and --ignore take it."""

    name: str
    severity: Severity
    topic: Topic
    explanation: str
    fix: str  # the next step, for a fault that gives none of its own
    in_engines: InEngines = InEngines.REFUSED
    cured_by: Cure = Cure.NONE
    # For a warning of the proof: the two models may differ, so they are not "Proved equal".
    withholds_proof: bool = False
    # For `explain`: what a user sees or risks and why, then one concrete case.
    why: str = ""
    example: str = ""

    def __repr__(self) -> str:
        return self.name
