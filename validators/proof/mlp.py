"""Compare an MLP as a whole, since its hidden channels may have been reordered, padded or rescaled."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import Array
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO
from gptqkit.formats.loader_tensors import fixed_mlps
from gptqkit.validators.proof.hidden_channels import ChannelMap, StoredMlp, candidates
from gptqkit.validators.proof.matrix import Matrix, brought_to_scale
from gptqkit.validators.proof.modules import (
    compare_in_strips,
    compare_matrices,
    compare_repacked,
    compare_tensor,
    has_strips,
    holds_floats,
)
from gptqkit.validators.proof.pair import Pair, Side
from gptqkit.validators.proof.records import Compared, combined
from gptqkit.validators.proof.rules import SETTING_DIFFERS

_Comparison: TypeAlias = Callable[[Matrix, Matrix], Compared]


class _Attempt(NamedTuple):
    """A mapping that did not hold. The feeders are compared only under one that explains the down projection."""

    mapping: ChannelMap
    down: Compared
    feeders: Compared | None


class _Match(NamedTuple):
    mapping: ChannelMap | None  # the one that holds
    compared: Compared


class MlpPair(NamedTuple):
    """One MLP, with the sizes that each side's own config gives it."""

    left: Mlp
    right: Mlp
    biases: tuple[str, ...]  # the feeders' that both sides have. They follow the hidden channels too


def pair_mlps(pair: Pair) -> tuple[list[MlpPair], list[Fault]]:
    """The MLPs that both sides have whole, and a fault for any other whose configs disagree on its width."""
    if pair.left.blueprint is None or pair.right.blueprint is None:
        return [], []
    on_the_right = {mlp.down: mlp for mlp in pair.right.blueprint.mlps}
    # A tensor of unknown use may depend on the hidden channels, so its MLP is compared module by module, as it is.
    fixed = fixed_mlps(pair.left.model, pair.left.blueprint)
    fixed |= fixed_mlps(pair.right.model, pair.right.blueprint)
    fixed |= {*pair.left.divisors, *pair.right.divisors}  # so do activation scales
    unsound = _not_as_configured(pair, pair.left) | _not_as_configured(pair, pair.right)
    shared_tensors = pair.left.model.tensors.keys() & pair.right.model.tensors.keys()
    biased = {name.removesuffix(".bias") for name in shared_tensors if name.endswith(".bias")}
    whole = []
    faults = []
    for left in pair.left.blueprint.mlps:
        right = on_the_right.get(left.down)
        if right is None:
            continue
        is_whole = unsound.isdisjoint(left.modules)
        if is_whole and left.down not in fixed and _differ_at_most_in_width(pair, left, right):
            biases = tuple([f"{name}.bias" for name in left.feeders if name in biased])
            whole.append(MlpPair(left, right, biases))
        elif left.width != right.width:
            message = f"The MLP is {left.width} wide in one config and {right.width} in the other."
            faults.append(Fault(SETTING_DIFFERS, message, CONFIG, left.down, fatal=True, cause="MLP width"))
    return whole, faults


def _differ_at_most_in_width(pair: Pair, left: Mlp, right: Mlp) -> bool:
    assert pair.left.blueprint is not None and pair.right.blueprint is not None
    left_hidden = pair.left.blueprint.projections[left.down].outputs
    right_hidden = pair.right.blueprint.projections[right.down].outputs
    return left.feeders == right.feeders and left_hidden == right_hidden


def _not_as_configured(pair: Pair, side: Side) -> set[str]:
    """The modules that the side's config calls for, and that it lacks or has in other sizes, or with such a bias."""
    assert side.blueprint is not None
    projections = side.blueprint.projections
    found = set()
    for name, expected in projections.items():
        module = side.model.module(name)
        sizes = pair.sizes(name, module) if module and holds_floats(module) else None
        if sizes != (expected.inputs, expected.outputs):
            found.add(name)
    for name, tensor in side.model.tensors.items():
        owner, _, part = name.rpartition(".")
        if part == "bias" and owner in projections and tensor.shape != (projections[owner].outputs,):
            found.add(owner)
    return found


def compare_mlp(pair: Pair, mlps: MlpPair) -> Compared:
    """Find a mapping of the hidden channels under which the whole MLP is equal.

    If there is none, report the differences under the one that best explains the down projection.
    """
    # Most MLPs were only repacked, and a small expert is compared in less time than a mapping is guessed.
    repacked = None if mlps.biases else compare_repacked(pair, (mlps.left.down, *mlps.left.feeders))
    return repacked or _match(pair, mlps).compared


def channel_map(pair: Pair, mlps: MlpPair) -> ChannelMap | None:
    """The mapping under which the whole MLP is equal, if there is one."""
    return _match(pair, mlps).mapping


def _match(pair: Pair, mlps: MlpPair) -> _Match:
    left = StoredMlp(pair, pair.left, mlps.left)
    right = StoredMlp(pair, pair.right, mlps.right)
    attempts = []
    for mapping in candidates(left, right, requantized=mlps.left.down in pair.lossy):
        down = _compare_down(pair, left, right, mapping)
        feeders = None
        if not down.mismatches:
            feeders = _compare_feeders(pair, mlps.left, mapping)
            if not down.faults and not feeders.faults:
                return _Match(mapping, combined([down, feeders]))
        attempts.append(_Attempt(mapping, down, feeders))
    best = min(attempts, key=lambda attempt: _differing(attempt.down))
    return _Match(None, combined([best.down, best.feeders or _compare_feeders(pair, mlps.left, best.mapping)]))


def _differing(result: Compared) -> int:
    """How many elements differ."""
    return sum(mismatch.count for mismatch in result.mismatches)


def _compare_down(pair: Pair, left: StoredMlp, right: StoredMlp, mapping: ChannelMap) -> Compared:
    """Compare the down projections under a mapping, and count the rewrites that it stands for."""
    name = left.mlp.down
    if mapping.only_reorders and has_strips(pair, name):
        return combined([Compared(rewrites=mapping.rewrites), compare_in_strips(pair, name, inputs=mapping.origins())])
    if mapping.changes_nothing:
        return compare_matrices(pair, name, left.down, right.down)
    faults = []
    for down, channels in ((left.down, mapping.left), (right.down, mapping.right)):
        padding = channels.padding()
        if len(padding) and not down.inputs(padding).is_zero():
            message = "The inputs that pad the MLP are not all zero."
            faults.append(Fault(PADDING_NOT_ZERO, message, tensor=name, fatal=True, cause="MLP inputs"))
    paired_left = left.down.inputs(mapping.left.kept())
    paired_right = right.down.inputs(mapping.right.kept())
    compare = partial(compare_matrices, pair, name)
    result = _compare_scaled(compare, paired_left, paired_right, mapping.factors, Matrix.scale_inputs)
    return combined([Compared(rewrites=mapping.rewrites, faults=tuple(faults)), result])


def _compare_feeders(pair: Pair, mlp: Mlp, mapping: ChannelMap) -> Compared:
    """Hold the gate and up projections, and their biases, to a mapping."""
    context = ""
    if mapping.rewrites:
        context = f" after undoing {mlp.down}'s {' and '.join(kind.value for kind in mapping.rewrites)}"
    results = []
    for name in mlp.feeders:
        if mapping.only_reorders and has_strips(pair, name):
            results.append(compare_in_strips(pair, name, outputs=mapping.origins(mlp.copies), context=context))
        elif mapping.changes_nothing:
            results.append(compare_matrices(pair, name, *pair.load(name)))
        else:
            compare = partial(compare_matrices, pair, name, context=context)
            results.append(_compare_outputs(compare, name, *pair.load(name), mlp, mapping))
        left_bias = pair.left.model.tensors.get(f"{name}.bias")
        right_bias = pair.right.model.tensors.get(f"{name}.bias")
        if left_bias and right_bias:
            # A bias has one axis, which runs over the outputs as the first of a weight does.
            left = Matrix(left_bias, inputs_first=False)
            right = Matrix(right_bias, inputs_first=False)
            results.append(_compare_outputs(partial(_compare_biases, name, context), name, left, right, mlp, mapping))
    return combined(results)


def _compare_biases(module: str, context: str, left: Matrix, right: Matrix) -> Compared:
    return compare_tensor(f"{module}.bias", left.as_tensor(), right.as_tensor(), context)


def _compare_outputs(
    compare: _Comparison, name: str, left: Matrix, right: Matrix, mlp: Mlp, mapping: ChannelMap
) -> Compared:
    """Compare a feeder's weights or its biases under a mapping."""
    copies = mlp.copies
    faults = []
    for matrix, channels in ((left, mapping.left), (right, mapping.right)):
        padding = channels.padding(copies)
        if len(padding) and not matrix.outputs(padding).is_zero():
            message = "The outputs that pad the MLP are not all zero."
            faults.append(Fault(PADDING_NOT_ZERO, message, tensor=name, fatal=True, cause="MLP outputs"))
    paired_left = left.outputs(mapping.left.kept(copies))
    paired_right = right.outputs(mapping.right.kept(copies))
    factors = mapping.up_factors(copies) if name == mlp.up else None
    result = _compare_scaled(compare, paired_left, paired_right, factors, Matrix.scale_outputs)
    return combined([Compared(faults=tuple(faults)), result])


def _compare_scaled(
    compare: _Comparison, left: Matrix, right: Matrix, factors: Array | None, scale: Callable[[Matrix, Array], Matrix]
) -> Compared:
    """Compare `right` with `left` times the factors, if there are any."""
    if factors is None:
        return compare(left, right)
    return min((compare(*scaled) for scaled in brought_to_scale(left, right, factors, scale)), key=_differing)
