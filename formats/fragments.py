"""Search a name for thousands of fragments at once. A config may have an entry for every module."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

_NUMBER = re.compile(r"([0-9]+)")


class Fragments:
    """Regular expressions of a fixed width: plain or escaped characters and `.`, with an optional `^` and `$`.

    The entries of a long list differ mostly in their numbers. So one search serves all those that are alike
    otherwise, and the numbers that it finds tell which of them match.
    """

    def __init__(self, expressions: Iterable[str]) -> None:
        templates: dict[str, dict[tuple[str, ...], list[int]]] = defaultdict(dict)
        for position, expression in enumerate(expressions):
            pieces = _NUMBER.split(expression)
            numbers = tuple(pieces[1::2])
            pieces[1::2] = [f"([0-9]{{{len(number)}}})" for number in numbers]
            templates["".join(pieces)].setdefault(numbers, []).append(position)
        self._searches = [(re.compile(template).search, by_numbers) for template, by_numbers in templates.items()]

    def found_in(self, name: str) -> set[int]:
        """The positions in the list of the fragments that occur in the name."""
        positions: set[int] = set()
        for search, by_numbers in self._searches:
            match = search(name)
            while match:
                positions.update(by_numbers.get(match.groups(), ()))
                # Only an occurrence with other numbers could add to these. It may overlap this one.
                match = search(name, match.start() + 1) if match.lastindex else None
        return positions


def endings(name: str) -> Iterator[str]:
    """The name, and then what follows each of its dots. Looking these up is quicker than trying a list's entries."""
    yield name
    while "." in name:
        name = name.partition(".")[2]
        yield name


class NameParts:
    """A list whose entries match any name that they are part of."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = list(entries)
        self._whole = set(self.entries)

    def matches(self, name: str) -> bool:
        """Whether some entry is part of the name."""
        return name in self._whole or bool(self._fragments.found_in(name))

    def found_in(self, name: str) -> list[str]:
        """The entries that are part of the name."""
        return [self.entries[position] for position in self._fragments.found_in(name)]

    @cached_property
    def _fragments(self) -> Fragments:
        return Fragments(map(re.escape, self.entries))
