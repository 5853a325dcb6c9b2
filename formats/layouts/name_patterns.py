"""Name modules in a label, so that it matches under the stored names and under those that loaders give them."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.model import Model

# The words that loaders put before a decoder's, a tower's or a head's name, or take away.
_NESTING_WORDS = ("model", "language_model")
# Other words for the same, which some engine exchanges for those.
_OTHER_NESTING_WORDS = ("transformer", "gpt_neox", "backbone", "thinker")
_BLOCK_OF_EXPERTS = r"\.experts$"


class Spellings:
    """The other names that loaders give a model's modules, by nesting them in another way."""

    def __init__(self, model: Model) -> None:
        names = [*model.linears, *model.tensors]
        roots = {name.partition(".")[0] for name in names}
        own_words = [word for word in _OTHER_NESTING_WORDS if word in roots]
        self._nesting = rf"(?:(?:{'|'.join((*_NESTING_WORDS, *own_words))})\.)*"
        self._strip = re.compile(self._nesting).match
        config = model.config
        is_wrapper = config.text is not config or config.family.decoder is not None
        is_nested = is_wrapper or any("language_model." in name for name in model.linears)
        has_tower = any(name.startswith("visual.") for name in model.tensors)
        # Where two modules differ only in their nesting, it is part of their names.
        self.vary = (is_nested or has_tower or bool(own_words)) and len(set(map(self.core, names))) == len(names)

    def core(self, name: str) -> str:
        """What a name is in every nesting."""
        nesting = self._strip(name)
        return name[nesting.end() :] if nesting else name

    def patterns(self, modules: Collection[str], everything: Collection[str]) -> list[str]:
        """As `name_patterns`, but they match in any nesting if loaders may change it."""
        if not self.vary or not modules:
            return name_patterns(modules, everything)
        chosen = {self.core(name) for name in modules}
        cores = [self.core(name) for name in everything]
        parts = _whole_parts(chosen, cores)
        patterns = [rf"{re.escape(part)}\..*" for part in sorted(parts)]
        patterns += name_patterns([core for core in chosen if _first_word(core) not in parts], cores)
        return [self._nesting + pattern for pattern in patterns]


def _whole_parts(chosen: set[str], everything: Collection[str]) -> set[str]:
    """The towers and the like whose modules are all chosen. One pattern takes them in, whatever a loader calls them."""
    with_others = {_first_word(name) for name in everything if name not in chosen}
    return {_first_word(name) for name in chosen if "." in name} - with_others - {"layers"}


def _first_word(name: str) -> str:
    return name.partition(".")[0]


def mixer_endings(model: Model, dense: Collection[str]) -> list[str]:
    """The ends of vLLM's names for the Mamba projections that are dense in every layer. It says `mixer` for `mamba`."""
    dense_leaves = {roles.leaf(name) for name in dense if ".mamba." in name}
    if not dense_leaves:
        return []
    packed_leaves = {roles.leaf(name) for name in model.linears if ".mamba." in name}
    return [f".mixer.{leaf}" for leaf in sorted(dense_leaves - packed_leaves)]


class _Around(NamedTuple):
    """What stands on either side of the last number in a module's name."""

    before: str
    after: str


def name_patterns(modules: Collection[str], everything: Collection[str]) -> list[str]:
    r"""Anchored patterns for these modules and no others, under their own names and those that engines fuse them to.

    Every number becomes \d+ if that takes in no other module. Failing that the last number does, or else it is listed.
    """
    if not modules:
        return []
    names, others = _with_fused_names(set(modules), everything)
    wildcards_of_others = {roles.wildcard(name) for name in others}
    surroundings_of_others = {_split_at_last_number(name)[0] for name in others}
    patterns = set()
    last_numbers: dict[_Around, list[str]] = defaultdict(list)
    for name in names:
        wildcard = roles.wildcard(name)
        if wildcard in wildcards_of_others:
            around, number = _split_at_last_number(name)
            last_numbers[around].append(number)
        else:
            patterns.add(re.escape(wildcard).replace(r"\*", r"\d+") + "$")
    for around, numbers in last_numbers.items():
        middle = _any_of(numbers) if around in surroundings_of_others else r"\d+"
        patterns.add(re.escape(around.before) + middle + re.escape(around.after) + "$")
    return sorted(map(_with_its_experts, patterns))


def _with_its_experts(pattern: str) -> str:
    """Widen the pattern for a block of experts to whatever is in it. Loaders differ on the projections' names."""
    if pattern.endswith(_BLOCK_OF_EXPERTS):
        return pattern.removesuffix("$") + r"(?:\..*)?$"
    return pattern


def _with_fused_names(chosen: set[str], everything: Collection[str]) -> tuple[set[str], set[str]]:
    """The names to match and the names to miss. A fused layer's is matched only if all its members are chosen."""
    names = set(chosen)
    others = set(everything) - chosen
    for served, members in roles.group_by_served_name(everything).items():
        if chosen.issuperset(members):
            if roles.expert_of(members[0]):
                names.difference_update(members)  # the block's pattern takes them in
            names.update(roles.names_in_engines(served))
        else:
            others.update(roles.names_in_engines(served))
    return names, others


def _split_at_last_number(name: str) -> tuple[_Around, str]:
    match = re.fullmatch(r"(.*\.)(\d+)(\..*)", name)
    if match is None:
        return _Around(name, ""), ""
    return _Around(match[1], match[3]), match[2]


def _any_of(numbers: list[str]) -> str:
    """A pattern for these numbers, in their order."""
    if len(numbers) == 1:
        return numbers[0]
    in_order = sorted(numbers, key=lambda number: (len(number), number))
    return f"(?:{'|'.join(in_order)})"
