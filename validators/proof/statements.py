"""Compare settings that may stand in any of several files."""

import json
from typing import Any, NamedTuple

from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import Fault
from gptqkit.formats.rule import Rule
from gptqkit.formats.tokenizer.stored import Statements

_SHOWN_CHARACTERS = 60


class Difference(NamedTuple):
    """A setting with two values. None stands for a side that does not state it."""

    file: str
    key: str
    left: Any
    right: Any

    @property
    def is_one_sided(self) -> bool:
        return self.left is None or self.right is None

    def as_fault(self, rule: Rule) -> Fault:
        message = f"`{self.key}` is {_shown(self.left)} against {_shown(self.right)}."
        data = {"key": self.key, "left": self.left, "right": self.right}
        return Fault(rule, message, self.file, cause=self.file, data=data)


def differences(left: Statements, right: Statements) -> list[Difference]:
    """The settings whose values in force differ, and those that one file states differently on the two sides.

    The second kind counts even where another file overrides it, since loaders differ in which file they read.
    """
    found: dict[str, Difference] = {}
    for file, settings in left.items():
        for key, value in settings.items():
            other = right.get(file, {}).get(key)
            if value is not None and other is not None and value != other:
                found.setdefault(key, Difference(file, key, value, other))

    left_in_force = _in_force(left)
    right_in_force = _in_force(right)
    for file, settings in (*right.items(), *left.items()):
        for key in settings:
            if left_in_force.get(key) != right_in_force.get(key):
                found.setdefault(key, Difference(file, key, left_in_force.get(key), right_in_force.get(key)))
    return list(found.values())


def _in_force(statements: Statements) -> Json:
    merged: Json = {}
    for settings in reversed(statements.values()):
        merged |= settings
    return merged


def _shown(value: Any) -> str:
    if value is None:
        return "not stated"
    return json.dumps(value)[:_SHOWN_CHARACTERS]
