"""Prove that a carried adapter does to the output what the original does to the source.

It is not told what the conversion did. How each MLP's channels correspond is worked out from the two models' weights,
and counts only if it makes those equal. The two adapters must then correspond in the same way.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gptqkit.formats.adapters.reader import Adapter, Entry, Part
from gptqkit.formats.adapters.sites import Site, Sites
from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.architectures.stacked_experts import GATE_UP
from gptqkit.formats.dtypes import Array, is_float, same_bits
from gptqkit.formats.faults import Fault
from gptqkit.formats.model import Model
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.proof.floats import numbers_of
from gptqkit.validators.proof.hidden_channels import ChannelMap, Channels
from gptqkit.validators.proof.mlp import MlpPair, channel_map, pair_mlps
from gptqkit.validators.proof.pair import Pair, pair_up
from gptqkit.validators.rules.adapters import ADAPTER_DIFFERS, wrong_modules

_FLOAT32_ROUNDING = 2.0**-24
_SMALLEST_FLOAT32 = 2.0**-149
# These name modules or the base model. What they decide is compared module by module.
_NAMING_KEYS = frozenset(
    {
        *("base_model_name_or_path", "revision", "target_modules", "exclude_modules", "modules_to_save"),
        *("layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"),
    }
)


@dataclass(frozen=True)
class AdapterProof:
    """How much of an adapter was compared. The verdict is "equal", "equal after one rounding" or "different"."""

    verdict: str
    modules: int
    tensors: int


class _Relation(NamedTuple):
    """How the side of one module that faces an MLP's hidden channels corresponds between the two models."""

    mapping: ChannelMap | None  # None if the models' MLPs are equal under none
    of_inputs: bool = False  # it is the down projection. A feeder faces the channels with its outputs
    copies: int = 1
    factors: Array | None = None  # what takes each paired input or output from the left to the right
    may_round: bool = False


class _Outcome(NamedTuple):
    fault: Fault | None = None
    rounded: bool = False


def prove_adapter(
    left_model: Model, right_model: Model, left: Adapter, right: Adapter, workers: Workers, lossy: Collection[str] = ()
) -> tuple[AdapterProof, list[Fault]]:
    """Compare every setting and tensor of two adapters, each on its own model."""
    left_sites = Sites(left_model)
    right_sites = Sites(right_model)
    faults = [*wrong_modules(left, left_sites), *wrong_modules(right, right_sites)]
    faults = [fault for fault in faults if fault.is_error]
    faults += _compare_settings(left, right)
    left_entries = _by_place(left, left_sites)
    right_entries = _by_place(right, right_sites)
    for place in sorted(left_entries.keys() ^ right_entries.keys()):
        entry = left_entries.get(place) or right_entries[place]
        faults.append(_differs(entry, "Only one of the two adapters has this tensor.", "one side only"))

    outcomes = []
    if not faults:
        modules = {place: _module_key(entry, left_sites) for place, entry in left_entries.items()}
        pair = pair_up(left_model, right_model, lossy)
        relations = _relations(pair, left_sites.key, set(modules.values()), workers)
        for place, entry in left_entries.items():
            other = right_entries[place]
            outcomes.append(_compare_scales(left, entry, right, other))
            site = left_sites.find(entry.module)
            if site and site.experts and modules[place] in relations:
                outcomes += _compare_stacks(entry, other, left.modules[entry.module], site, relations)
                continue
            is_dora = Part.MAGNITUDE in left.modules[entry.module]
            inputs_first = entry.part is Part.WEIGHT and pair.inputs_first(entry.module)
            outcomes.append(_compare_entries(entry, other, relations.get(modules[place]), is_dora, inputs_first))
    faults += [outcome.fault for outcome in outcomes if outcome.fault]

    verdict = "equal after one rounding" if any(outcome.rounded for outcome in outcomes) else "equal"
    return AdapterProof("different" if faults else verdict, len(left.modules), len(left.entries)), faults


def _by_place(adapter: Adapter, sites: Sites) -> dict[tuple[str, str], Entry]:
    return {(sites.key(entry.module), entry.ending): entry for entry in adapter.entries}


def _module_key(entry: Entry, sites: Sites) -> str:
    site = sites.around(entry.module)
    return sites.key(site.name if site else entry.module)


def _differs(entry: Entry, message: str, cause: str) -> Fault:
    return Fault(ADAPTER_DIFFERS, message, tensor=entry.name, fatal=True, cause=cause)


def _compare_settings(left: Adapter, right: Adapter) -> Iterator[Fault]:
    left_stated = left.settings.stated
    right_stated = right.settings.stated
    for key in sorted((left_stated.keys() | right_stated.keys()) - _NAMING_KEYS):
        if left_stated.get(key) != right_stated.get(key):
            yield Fault(ADAPTER_DIFFERS, f"The two adapters' configs differ in `{key}`.", fatal=True, cause="setting")


def _compare_scales(left: Adapter, entry: Entry, right: Adapter, other: Entry) -> _Outcome:
    if entry.part is Part.A and left.settings.scale(entry.module) != right.settings.scale(other.module):
        return _Outcome(_differs(other, "The two adapters' configs scale this module differently.", "scale"))
    return _Outcome()


def _relations(pair: Pair, key: Callable[[str], str], adapted: Set[str], workers: Workers) -> dict[str, _Relation]:
    """By module, for the adapted MLPs whose hidden channels are not the same on both sides."""
    mlps = [mlp for mlp in pair_mlps(pair)[0] if not adapted.isdisjoint(map(key, _by_module(mlp.left, None)))]
    tasks = [Task(partial(channel_map, pair, mlp), _size(pair, mlp)) for mlp in mlps]
    relations: dict[str, _Relation] = {}
    for mlp, mapping in zip(mlps, workers.run(tasks, "proving the adapter"), strict=True):
        if mapping is None or mapping.rewrites:
            relations |= {key(module): relation for module, relation in _by_module(mlp.left, mapping).items()}

    # Activation scales that only one side applies lie in the other's down projection.
    for down in pair.left.divisors.keys() ^ pair.right.divisors.keys():
        is_left = down in pair.left.divisors
        divisors = numbers_of((pair.left if is_left else pair.right).divisors[down].read()).astype(float)
        in_place = Channels(np.arange(len(divisors)), len(divisors))
        factors = 1 / divisors if is_left else divisors
        relations[key(down)] = _Relation(ChannelMap(in_place, in_place), True, factors=factors, may_round=True)
    return relations


def _by_module(mlp: Mlp, mapping: ChannelMap | None) -> dict[str, _Relation]:
    """The relation of each module under whose name an adapter can reach the MLP."""

    def factors_of(copies: int) -> Array | None:
        return mapping.up_factors(copies) if mapping else None

    relations = dict.fromkeys(mlp.feeders, _Relation(mapping, copies=mlp.copies))
    relations[mlp.up] = _Relation(mapping, copies=mlp.copies, factors=factors_of(mlp.copies))
    relations[mlp.down] = _Relation(mapping, of_inputs=True, factors=mapping.factors if mapping else None)
    if len(mlp.feeders) == 2:
        relations[roles.sibling(mlp.down, GATE_UP)] = _Relation(mapping, copies=2, factors=factors_of(2))
    if expert := roles.expert_of(mlp.down):
        relations[expert.block] = _Relation(None)  # a tensor for all the experts is compared for each
    return relations


def _size(pair: Pair, mlp: MlpPair) -> int:
    """The bytes of the MLP's weights, at 4 bits each."""
    down = pair.right.model.module(mlp.right.down)
    assert down is not None
    return len(mlp.right.modules) * math.prod(pair.sizes(mlp.right.down, down)) // 2


def _compare_entries(
    left: Entry, right: Entry, relation: _Relation | None, is_dora: bool, inputs_first: bool
) -> _Outcome:
    """Compare one tensor, under its module's relation if it has an axis that faces the hidden channels."""
    if relation is None:
        return _compare_as_stored(left, right)
    if relation.mapping is None or left.part is Part.UNKNOWN:
        return _Outcome(_differs(right, "The hidden channels of this tensor's MLP cannot be matched.", "no mapping"))
    is_scaled = relation.factors is not None and (relation.factors != 1).any()
    if relation.of_inputs and left.part is Part.MAGNITUDE and is_scaled:
        return _Outcome(_differs(right, "DoRA's lengths change with the scale of the inputs.", "lengths"))
    has_inputs = left.part in (Part.A, Part.WEIGHT)
    has_outputs = left.part is not Part.A
    if not (has_inputs if relation.of_inputs else has_outputs):
        return _compare_as_stored(left, right)
    turn = relation.of_inputs != inputs_first
    needs_a_length = is_dora and left.part is Part.B
    return _compare_by_channel(_as_rows(left, turn), _as_rows(right, turn), right, relation, needs_a_length)


def _compare_stacks(
    left: Entry, right: Entry, parts: Mapping[Part, Entry], site: Site, relations: Mapping[str, _Relation]
) -> Iterator[_Outcome]:
    """Compare one of the two matrices that a block's experts share, expert by expert."""
    sizes = [entry.tensor.shape[entry.part is Part.A] for entry in parts.values() if entry.part in (Part.A, Part.B)]
    if len(parts) != 2 or len(set(sizes)) != 2:
        yield _Outcome(_differs(right, "Nothing shows which axis faces the experts' channels.", "no mapping"))
        return
    first, second = (_by_expert(entry, site.experts) for entry in (left, right))
    if first.shape[1] == site.outputs:
        yield _compare_as_stored(left, right)
        return
    is_down = first.shape[1] == site.inputs
    for down, left_rows, right_rows in zip(site.mlps, first, second, strict=True):
        relation = relations.get(down if is_down else roles.sibling(down, GATE_UP))
        if relation and relation.mapping:
            yield _compare_by_channel(left_rows, right_rows, right, relation, needs_a_length=False)
        elif relation or not np.array_equal(left_rows, right_rows):
            yield _Outcome(_differs(right, "The two adapters' tensors differ.", "values"))


def _by_expert(entry: Entry, experts: int) -> Array:
    """A shared matrix in float64 as [experts, inputs or outputs, rank], cut as PEFT cuts it."""
    values = numbers_of(entry.tensor.read()).astype(float)
    if entry.part is Part.A:
        return values.reshape(experts, -1, values.shape[1]).transpose(0, 2, 1)
    return values.reshape(len(values), -1, experts).transpose(2, 0, 1)


def _compare_as_stored(left: Entry, right: Entry) -> _Outcome:
    first = left.tensor.read()
    second = right.tensor.read()
    if is_float(first.dtype) and is_float(second.dtype):
        is_equal = np.array_equal(numbers_of(first), numbers_of(second))
    else:
        is_equal = same_bits(first, second)
    return _Outcome(None if is_equal else _differs(right, "The two adapters' tensors differ.", "values"))


def _as_rows(entry: Entry, turn: bool) -> Array:
    """The tensor in float64, with a row for each hidden channel."""
    values = numbers_of(entry.tensor.read()).astype(float)
    if entry.part not in (Part.A, Part.B, Part.WEIGHT):
        return values.reshape(-1, 1)
    return values.T if turn else values


def _compare_by_channel(left: Array, right: Array, entry: Entry, relation: _Relation, needs_a_length: bool) -> _Outcome:
    mapping = relation.mapping
    assert mapping is not None
    for rows, channels in ((left, mapping.left), (right, mapping.right)):
        is_zero = ~rows[channels.padding(relation.copies)].any(axis=1)
        # Under DoRA the magnitude silences a channel, and weights of no length would give a NaN.
        is_silent = ~is_zero if needs_a_length else is_zero
        if not is_silent.all():
            return _Outcome(_differs(entry, "The adapter does not leave the MLP's padding silent.", "padding"))

    expected = left[mapping.left.kept(relation.copies)]
    if relation.factors is not None:
        expected = expected * relation.factors[:, None]
    found = right[mapping.right.kept(relation.copies)]
    if np.array_equal(expected, found):
        return _Outcome()
    may_be_close = relation.may_round and expected.shape == found.shape
    if may_be_close and np.allclose(found, expected, rtol=_FLOAT32_ROUNDING, atol=_SMALLEST_FLOAT32):
        return _Outcome(rounded=True)
    message = "The adapter's tensor does not follow the change of its MLP's hidden channels."
    return _Outcome(_differs(entry, message, "channels"))
