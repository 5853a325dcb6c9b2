"""What changed since the last release, as reports hold it."""

import json
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Aspect: TypeAlias = Literal[
    "settings", "scheme", "weights", "tokenizer", "chat template", "generation defaults", "files", "verdicts"
]
Effect: TypeAlias = Literal["stops serving", "loss", "neutral"]

_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Change:
    """One difference from the last release. `subject` is the setting, file, part or target that it concerns.

    `old` and `new` are its values, where they are short enough to give. None stands for one that is absent.
    """

    aspect: Aspect
    effect: Effect
    subject: str
    message: str
    file: str | None = None
    old: Any = None
    new: Any = None


@dataclass(frozen=True)
class Gap:
    """Something that could not be compared with the last release, and why."""

    subject: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    """A checkpoint beside its last release, which `source` names. The weights' values are never compared.

    `revision` is that release's commit, if it is on the Hub. `targets` are those whose verdicts were compared.
    """

    source: str
    revision: str | None
    changes: tuple[Change, ...]
    not_compared: tuple[Gap, ...]
    targets: tuple[str, ...] = ()


def loss_if(is_lost: bool) -> Effect:
    return "loss" if is_lost else "neutral"


def changed_value(aspect: Aspect, is_lost: bool, key: str, file: str, old: Any, new: Any) -> Change:
    """The change of one setting in one file."""
    return Change(aspect, loss_if(is_lost), key, f"`{key}` was {_shown(old)} and is now {_shown(new)}.", file, old, new)


def _shown(value: Any) -> str:
    if value is None:
        return "not set"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
