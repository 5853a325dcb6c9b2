"""Compare an MLP as a whole, since its hidden channels may have been reordered, padded or rescaled."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.proof.hidden_channels import ChannelMap, candidates
from gptqkit.validators.proof.matrix import Matrix, compare, scaled, select_along
from gptqkit.validators.proof.modules import compare_matrices, compare_tensor, holds_floats, module_result
from gptqkit.validators.proof.pair import Pair, Side
from gptqkit.validators.proof.records import Compared, combined
from gptqkit.validators.proof.rules import SETTING_DIFFERS
from gptqkit.validators.proof.values import Difference


class MlpPair(NamedTuple):
    """One MLP, with the sizes that each side's own config gives it."""

    left: Mlp
    right: Mlp


class _Explanation(NamedTuple):
    """How the two down projections differ once a mapping is undone. Without a mapping, as they are."""

    difference: Difference
    mapping: ChannelMap | None = None
    left_is_rewritten: bool = False


class _Feeder(NamedTuple):
    """One side's gate or up projection."""

    matrix: Matrix
    bias: Tensor | None


def pair_mlps(pair: Pair) -> tuple[list[MlpPair], list[Fault]]:
    """The MLPs that both sides have whole, and a fault for any other whose configs disagree on its width."""
    if pair.left.blueprint is None or pair.right.blueprint is None:
        return [], []
    on_the_right = {mlp.down: mlp for mlp in pair.right.blueprint.mlps}
    whole = []
    faults = []
    for left in pair.left.blueprint.mlps:
        right = on_the_right.get(left.down)
        if right is None:
            continue
        if _differ_at_most_in_width(pair, left, right):
            whole.append(MlpPair(left, right))
        elif left.width != right.width:
            message = f"The MLP is {left.width} wide in one config and {right.width} in the other."
            faults.append(Fault(SETTING_DIFFERS, message, CONFIG, left.down, fatal=True, cause="MLP width"))
    return whole, faults


def _differ_at_most_in_width(pair: Pair, left: Mlp, right: Mlp) -> bool:
    assert pair.left.blueprint is not None and pair.right.blueprint is not None
    left_hidden = pair.left.blueprint.projections[left.down].outputs
    right_hidden = pair.right.blueprint.projections[right.down].outputs
    if left.feeders != right.feeders or left_hidden != right_hidden:
        return False
    return _is_whole(pair, pair.left, left) and _is_whole(pair, pair.right, right)


def _is_whole(pair: Pair, side: Side, mlp: Mlp) -> bool:
    """Whether the side has each of the MLP's modules, in the sizes that its config gives."""
    assert side.blueprint is not None
    for name in mlp.modules:
        module = side.model.module(name)
        expected = side.blueprint.projections[name]
        if module is None or not holds_floats(module):
            return False
        if pair.sizes(name, module) != (expected.inputs, expected.outputs):
            return False
        bias = side.model.tensors.get(f"{name}.bias")
        if bias and bias.shape != (expected.outputs,):
            return False
    return True


def compare_mlp(pair: Pair, mlps: MlpPair) -> Compared:
    """Find the mapping that explains the down projection, then hold the feeders and their biases to it."""
    down, explanation = _compare_down(pair, mlps)
    feeders = [_compare_feeder(pair, mlps.left, name, explanation) for name in mlps.left.feeders]
    return combined([down, *feeders])


def _compare_down(pair: Pair, mlps: MlpPair) -> tuple[Compared, _Explanation]:
    name = mlps.left.down
    left, right = pair.load(name)
    explanation = _best(_explanations(pair, mlps, left, right))
    if name in pair.lossy:
        result = compare_matrices(pair, name, left, right)
    else:
        result = module_result(pair, name, explanation.difference)
    mapping = explanation.mapping
    if mapping is None:
        return result, explanation

    faults = []
    rewritten = left if explanation.left_is_rewritten else right
    padding = mapping.padding()
    if len(padding) and not rewritten.inputs(padding).is_zero():
        message = "The inputs that pad the MLP are not all zero."
        faults.append(Fault(PADDING_NOT_ZERO, message, tensor=name, fatal=True, cause="MLP inputs"))
    return combined([Compared(rewrites=mapping.rewrites, faults=tuple(faults)), result]), explanation


def _explanations(pair: Pair, mlps: MlpPair, left: Matrix, right: Matrix) -> Iterator[_Explanation]:
    """Every way to relate the down projections, the likeliest first. Each costs a comparison, so they are lazy."""
    name = mlps.left.down

    def unchanged() -> Iterator[_Explanation]:
        if mlps.left.width == mlps.right.width:
            yield _Explanation(Difference() if name in pair.lossy else compare(left, right))

    def rewritten() -> Iterator[_Explanation]:
        for mapping, restored in candidates(left, right, mlps.left.width, mlps.right.width, mlps.left.gated):
            yield _Explanation(compare(left, restored), mapping)
        for mapping, restored in candidates(right, left, mlps.right.width, mlps.left.width, mlps.left.gated):
            yield _Explanation(compare(restored, right), mapping, left_is_rewritten=True)

    before = pair.left.model.linears.get(name)
    after = pair.right.model.linears.get(name)
    likely_folded = before and after and before.spec.act_order != after.spec.act_order
    return chain(rewritten(), unchanged()) if likely_folded else chain(unchanged(), rewritten())


def _best(explanations: Iterator[_Explanation]) -> _Explanation:
    """The first that leaves no difference, or else the one that leaves the fewest."""
    tried = []
    for explanation in explanations:
        if not explanation.difference.count:
            return explanation
        tried.append(explanation)
    return min(tried, key=lambda explanation: explanation.difference.count)


def _compare_feeder(pair: Pair, mlp: Mlp, name: str, explanation: _Explanation) -> Compared:
    left_matrix, right_matrix = pair.load(name)
    left = _Feeder(left_matrix, pair.left.model.tensors.get(f"{name}.bias"))
    right = _Feeder(right_matrix, pair.right.model.tensors.get(f"{name}.bias"))
    results = []
    context = ""
    if mapping := explanation.mapping:
        context = f" after undoing {mlp.down}'s {' and '.join(kind.value for kind in mapping.rewrites)}"
        if explanation.left_is_rewritten:
            results.append(_check_padded_outputs(name, left, mapping))
            left = _undo(name, left, mlp, mapping)
        else:
            results.append(_check_padded_outputs(name, right, mapping))
            right = _undo(name, right, mlp, mapping)
    results.append(compare_matrices(pair, name, left.matrix, right.matrix, context))
    if left.bias and right.bias:
        results.append(compare_tensor(f"{name}.bias", left.bias, right.bias, context))
    return combined(results)


def _check_padded_outputs(name: str, feeder: _Feeder, mapping: ChannelMap) -> Compared:
    padding = mapping.padding(roles.copies_in(name))
    if not len(padding):
        return Compared()
    bias_is_zero = feeder.bias is None or all_zero(feeder.bias.read()[padding])
    if bias_is_zero and feeder.matrix.outputs(padding).is_zero():
        return Compared()
    message = "The outputs that pad the MLP are not all zero."
    return Compared(faults=(Fault(PADDING_NOT_ZERO, message, tensor=name, fatal=True, cause="MLP outputs"),))


def _undo(name: str, feeder: _Feeder, mlp: Mlp, mapping: ChannelMap) -> _Feeder:
    """The rewritten feeder with its outputs in the original order and scale, and without padding."""
    copies = roles.copies_in(name)
    kept = mapping.kept(copies)
    matrix = feeder.matrix.outputs(kept)
    bias = feeder.bias and select_along(feeder.bias, kept, 0)
    factors = mapping.up_factors(copies)
    if name != mlp.up or factors is None:
        return _Feeder(matrix, bias)
    return _Feeder(matrix.scale_outputs(factors), bias and scaled(bias, factors))
