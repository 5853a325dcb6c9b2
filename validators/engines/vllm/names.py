"""The names under which a release of vLLM builds a checkpoint's modules."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.nesting import unnested
from gptqkit.formats.model import Model
from gptqkit.validators.engines.tables import Release, table_of
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.architecture import Architecture
from gptqkit.validators.engines.vllm.odd_names import odd_prefixes

# By the kind of match, each old text with its new one. A new text of None means that the tensor is passed over.
Renamings = Mapping[str, Mapping[str, str | None]]

EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_PROJECTIONS = ("w1", "w3", "w2")
_TOWERS = ("vision_tower.", "visual.")
_UNREAD = "unread"
_BACKEND_MODULE = "transformers"
# The transformers backend holds any base model as `model`, beside a head called `lm_head` (transformers/base.py).
_BACKEND_RENAMINGS: Renamings = {
    "regex": {
        r"^(transformer|gpt_neox|backbone)\.": "model.",
        r"^language_model\.model\.": "model.language_model.",
        r"^(language_model\.lm_head|embed_out)\b": "lm_head",
        r"^(vision_tower|multi_modal_projector|visual)\b": r"model.\1",
    }
}
# What most wrappers do with the names that transformers saves.
_WRAPPER_RENAMINGS: Renamings = {
    "regex": {r"^model\.(?=vision|visual|multi_modal|audio)": ""},
    "prefix": {
        "model.language_model.": "language_model.model.",
        "model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
    },
}


class Kind(Enum):
    """The class of a layer, which decides how a label is applied to it."""

    LINEAR = auto()
    EXPERTS = auto()
    HEAD = auto()
    EMBEDDING = auto()


class BuiltLayer(NamedTuple):
    """One layer of vLLM's model."""

    name: str
    kind: Kind
    parts: tuple[str, ...]  # the names by which it looks a fused layer or a block of experts up; or else its own


class Fusions(NamedTuple):
    """The parts by which a label is asked about each fused layer, as a model's classes state them."""

    in_decoder: Mapping[str, Sequence[str]]
    # A tower is built before the decoder has added its own. None where every fusion is known, or they are unread.
    in_towers: Mapping[str, Sequence[str]] | None


class VllmNames:
    """How one architecture renames stored modules, and which it looks up by their parts."""

    def __init__(self, renamings: Renamings, fusions: Fusions, odd: Mapping[str, str]) -> None:
        self._renamings = renamings
        self._fusions = fusions
        self._odd_prefixes = odd

    def of_entry(self, entry: str) -> str:
        """What becomes of an entry of a label's list. It is renamed as a tensor would be, but never dropped."""
        for pattern, new in self._changes("regex"):
            entry = re.sub(pattern, new, entry)
        for old, new in self._changes("substr"):
            entry = entry.replace(old, new, 1)
        for old, new in self._changes("prefix"):
            if entry.startswith(old):
                entry = new + entry.removeprefix(old)
        for old, new in self._changes("suffix"):
            if entry.endswith(old):
                entry = entry.removesuffix(old) + new
        return entry

    def of_pattern(self, pattern: str) -> str:
        """What becomes of a compressed-tensors pattern that spells out a renamed text, from 0.35."""
        for old, new in self._changes("substr"):
            if found := re.search(_as_spelled_in_patterns(old), pattern):
                pattern = pattern.replace(found[0], re.escape(new), 1)
        for old, new in self._changes("prefix"):
            if old and (found := re.match(rf"\^?{_as_spelled_in_patterns(old)}", pattern)):
                pattern = re.escape(new) + pattern.removeprefix(found[0])
        return pattern

    def of_module(self, module: str) -> str:
        """A stored module's name in the built model."""
        return self.of_entry(f"{module}.weight").removesuffix(".weight")

    def passes_over(self, module: str) -> bool:
        """Whether the loader drops the module's tensors."""
        prefixes = self._renamings.get("prefix", {})
        return any(new is None and f"{module}.".startswith(old) for old, new in prefixes.items())

    def layer(self, served: str, members: Sequence[str], kind: Kind) -> BuiltLayer:
        """The layer that holds these stored modules. `served` is its name among the stored names."""
        if kind is Kind.EXPERTS:
            block = self._as_shown_to_label(self.of_entry(served))
            return BuiltLayer(block, kind, self._expert_parts(block, members))
        name = self.of_module(served if len(members) > 1 else members[0])
        leaves = [roles.leaf(self.of_module(member)) for member in members]
        if len(members) > 1:
            name = roles.sibling(name, self._fused_leaf(leaves) or roles.leaf(name))
        name = self._as_shown_to_label(name)
        return BuiltLayer(name, kind, tuple(roles.sibling(name, leaf) for leaf in self._parts(name, leaves)))

    def _as_shown_to_label(self, layer: str) -> str:
        for pattern, new in self._odd_prefixes.items():
            layer = re.sub(pattern, new, layer)
        return layer

    def _parts(self, layer: str, stored_leaves: Sequence[str]) -> Sequence[str]:
        """The last words of the names by which a layer is looked up."""
        leaf = roles.leaf(layer)
        if self._fusions.in_towers is not None and unnested(layer).startswith(_TOWERS):
            return self._fusions.in_towers.get(leaf, [leaf])
        if len(stored_leaves) > 1:
            return stored_leaves
        # A module that is stored fused is still looked up by the parts that the model's class names.
        return self._fusions.in_decoder.get(leaf, [leaf])

    def _fused_leaf(self, leaves: Sequence[str]) -> str | None:
        """The class's own name for the layer that joins these."""
        known = self._fusions.in_decoder
        return next((fused for fused, parts in known.items() if set(parts) == set(leaves)), None)

    def _expert_parts(self, block: str, members: Sequence[str]) -> tuple[str, ...]:
        """The projections of the first expert, which stand for the block."""
        leaves = _NUMBERED_PROJECTIONS if roles.leaf(members[0]) in _NUMBERED_PROJECTIONS else EXPERT_PROJECTIONS
        return tuple(f"{block}.0.{leaf}" for leaf in leaves)

    def _changes(self, kind: str) -> list[tuple[str, str]]:
        return [(old, new) for old, new in self._renamings.get(kind, {}).items() if new is not None]


def _as_spelled_in_patterns(text: str) -> str:
    """A pattern that finds the text within another pattern, whose dots may be escaped."""
    return r"\\?\.".join(map(re.escape, text.split(".")))


def _release_of(target: Target) -> Release:
    return table_of("vllm").nearest(target.version)


def runs_on_backend(model: Model, target: Target) -> bool:
    """Whether the release's registry hands the architecture to the transformers backend."""
    served_by = _release_of(target).get("classes", Architecture(model, target).name)
    return served_by is not None and served_by.startswith(_BACKEND_MODULE)


def possible_names(model: Model, target: Target) -> list[VllmNames]:
    """The model's names in this release. If the table could not read them, the likely alternatives."""
    release = _release_of(target)
    architecture = Architecture(model, target).name
    if runs_on_backend(model, target) or not release.has("classes", architecture):
        return [VllmNames(_BACKEND_RENAMINGS, Fusions({}, None), {})]
    renamings = release.get("renamings", architecture) or {}
    if renamings != _UNREAD:
        candidates = [renamings]
    elif release.get("architectures", architecture) == "multimodal":
        candidates = [{}, _WRAPPER_RENAMINGS]
    else:
        candidates = [{}]
    fusions = _fusions(model, release.get("fused", architecture) or {})
    return [VllmNames(candidate, fusions, odd_prefixes(model, target)) for candidate in candidates]


def _fusions(model: Model, tabled: Mapping[str, Sequence[str]] | str) -> Fusions:
    if isinstance(tabled, str):  # unread
        return Fusions({}, None)
    if roles.vllm_expects_gate_up_apart(model.config.text.model_type):
        return Fusions({**tabled, "gate_up_proj": ("gate_proj", "up_proj")}, tabled)
    return Fusions(tabled, tabled)
