"""Compare one module, or one plain tensor, and put the result into words."""

from collections.abc import Sequence
from functools import lru_cache

from gptqkit.formats.dtypes import FLOAT64, Array, is_float
from gptqkit.formats.faults import Fault
from gptqkit.formats.layer import Layer, Spec
from gptqkit.formats.layouts.strips import is_large
from gptqkit.formats.loader_tensors import activation_scales
from gptqkit.formats.model import Linear
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.proof.floats import numbers_of
from gptqkit.validators.proof.matrix import Matrix, compare
from gptqkit.validators.proof.pair import Pair
from gptqkit.validators.proof.records import Compared, Loss, Mismatch, combined
from gptqkit.validators.proof.rules import CAST_OVERFLOW, TENSOR_UNACCOUNTED, WEIGHTS_DIFFER
from gptqkit.validators.proof.strips import compare_with_strips
from gptqkit.validators.proof.values import Difference, compare_requantized, compare_tensors, same_operands


def why_not_comparable(pair: Pair, name: str, left: Linear | Tensor, right: Linear | Tensor) -> Fault | None:
    """The fault, if the headers already show that a module's two weights differ."""
    first = list(pair.sizes(name, left))
    second = list(pair.sizes(name, right))
    if first != second:
        message = f"The module's [inputs, outputs] are {first} in the first checkpoint and {second} in the second."
        return Fault(WEIGHTS_DIFFER, message, tensor=name, fatal=True, cause="sizes")
    if not (holds_floats(left) and holds_floats(right)):
        message = "The module's dense weight is not a float tensor."
        return Fault(WEIGHTS_DIFFER, message, tensor=name, fatal=True, cause="dtype")
    return None


def holds_floats(module: Linear | Tensor) -> bool:
    return isinstance(module, Linear) or is_float(module.dtype)


def one_sided(name: str, file: str | None, in_left: bool) -> Fault:
    """The fault for a module or tensor that only one side has."""
    side = "first" if in_left else "second"
    message = f"Only the {side} checkpoint has this module or tensor."
    return Fault(TENSOR_UNACCOUNTED, message, file, name, fatal=True, cause=f"only in the {side}")


def compare_module(pair: Pair, name: str) -> Compared:
    """Compare a module as each side's loader would run it."""
    left_scales = pair.left.divisors.get(name)
    right_scales = pair.right.divisors.get(name)
    scales = left_scales or right_scales
    if scales is None or (left_scales and right_scales):  # scales that both sides apply are compared as tensors
        if has_strips(pair, name):
            return compare_in_strips(pair, name)
        return compare_matrices(pair, name, *pair.load(name))

    left, right = pair.load(name)
    divisors = numbers_of(scales.read()).astype(FLOAT64)
    if (divisors == 1).all():
        kind = RewriteKind.DROP_INERT
        result = compare_matrices(pair, name, left, right)
    else:
        kind = RewriteKind.ABSORB
        if left_scales:
            left = left.divide_inputs(divisors, keep_packed=isinstance(right.weight, Layer))
        else:
            right = right.divide_inputs(divisors, keep_packed=isinstance(left.weight, Layer))
        result = compare_matrices(pair, name, left, right, " after applying the activation scales that only AWQ reads")
    was_removed = left_scales is not None and name not in activation_scales(pair.right.model)
    return combined([result, Compared(rewrites=(kind,))]) if was_removed else result


def compare_repacked(pair: Pair, names: Sequence[str]) -> Compared | None:
    """The result for small packed modules with the same codes, scales and zero points on both sides.

    It is None for any others, which may still be equal.
    """
    weights = 0
    for name in names:
        left = pair.left.model.linears.get(name)
        right = pair.right.model.linears.get(name)
        if left is None or right is None or name in pair.lossy:
            return None
        # Should the values differ, the module is read again, which only a small one can afford.
        if is_large(left.spec) or not _looks_only_repacked(left.spec, right.spec):
            return None
        if not same_operands(left.layer(), right.layer()):
            return None
        weights += left.spec.inputs * left.spec.outputs
    return Compared(len(names), weights)


@lru_cache(maxsize=4096)
def _looks_only_repacked(before: Spec, after: Spec) -> bool:
    """Whether the specs show no rewrite."""
    is_cast = before.scale_dtype != after.scale_dtype
    is_folded = before.act_order and not after.act_order
    return not (is_cast or is_folded or _rewrites_between(before, after))


def has_strips(pair: Pair, name: str) -> bool:
    """Whether a module is packed on both sides, and can be compared with the right side read in strips."""
    right = pair.right.model.linears.get(name)
    return bool(right and right.strips) and name in pair.left.model.linears and name not in pair.lossy


def compare_in_strips(
    pair: Pair, name: str, inputs: Array | None = None, outputs: Array | None = None, context: str = ""
) -> Compared:
    """Compare a module that `has_strips`. `inputs` and `outputs` are as in `compare_with_strips`."""
    strips = pair.right.model.linears[name].strips
    assert strips is not None
    difference = compare_with_strips(pair.left.model.linears[name], strips(), inputs, outputs)
    return module_result(pair, name, difference, context)


def read_differently(pair: Pair) -> list[Fault]:
    """The faults for tensors of unknown use that both sides have, where their loaders are not the same."""
    left = pair.left.model
    right = pair.right.model
    if left.layout.method is right.layout.method:
        return []
    understood = set(activation_scales(left).values())
    faults = []
    for name in dict.fromkeys([*pair.left.loader_tensors, *pair.right.loader_tensors]):
        if name in left.tensors and name in right.tensors and name not in understood:
            message = f"The tensor has no known use, and {left.layout.name} and {right.layout.name} load differently."
            file = right.tensors[name].file
            faults.append(Fault(TENSOR_UNACCOUNTED, message, file, name, cause="read by different loaders"))
    return faults


def compare_matrices(pair: Pair, name: str, left: Matrix, right: Matrix, context: str = "") -> Compared:
    """Compare a module's loaded weights, or measure the loss of one that was requantized.

    `context` says what was undone first, for the message.
    """
    if name in pair.lossy and isinstance(left.weight, Layer) and isinstance(right.weight, Layer):
        measured = compare_requantized(left.weight, right.weight)
        loss = Loss(name, measured.relative_error, measured.largest_error)
        return module_result(pair, name, measured.too_far, context)._replace(losses=(loss,))
    return module_result(pair, name, compare(left, right), context)


def module_result(pair: Pair, name: str, difference: Difference, context: str = "") -> Compared:
    """Count a module whose weights were compared, with the rewrites that its two specs show."""
    before = pair.left.model.linears.get(name)
    after = pair.right.model.linears.get(name)
    packed = before or after
    rewrites: tuple[RewriteKind, ...] = ()
    if before and not after:
        rewrites = (RewriteKind.STORE_DENSE,)
    elif before and after and name not in pair.lossy:
        rewrites = _rewrites_between(before.spec, after.spec)
    if packed is None:
        counted = Compared(tensors=1, largest_error=difference.rounding_error)
    else:
        weights = packed.spec.inputs * packed.spec.outputs
        counted = Compared(modules=1, weights=weights, largest_error=difference.rounding_error, rewrites=rewrites)
    if not difference.count:
        return counted
    stored = pair.right.model.module(name)
    result = _result(name, stored.file if stored else None, difference, is_module=True, context=context)
    return combined([counted._replace(largest_error=0.0), result])


def _rewrites_between(before: Spec, after: Spec) -> tuple[RewriteKind, ...]:
    kinds = []
    if after.bits > before.bits:
        kinds.append(RewriteKind.WIDEN)
    rows_in_a_group = before.inputs if before.group_size == -1 else min(before.group_size, before.inputs)
    if 0 < after.group_size < rows_in_a_group:
        kinds.append(RewriteKind.SPLIT_GROUPS)
    return tuple(kinds)


def compare_tensor(name: str, left: Tensor, right: Tensor, context: str = "") -> Compared:
    """Compare two plain tensors of one shape."""
    result = _result(name, right.file, compare_tensors(left, right), is_module=False, context=context)
    return result._replace(tensors=1)


def _result(name: str, file: str | None, difference: Difference, is_module: bool, context: str) -> Compared:
    if not difference.count:
        return Compared(largest_error=difference.rounding_error)
    noun = "weight" if is_module else "value"
    axes = "[input, output] = " if is_module else ""
    verb = "overflow" if difference.overflow else "differ"
    amount = f"1 {noun} {verb}s" if difference.count == 1 else f"{difference.count:,} {noun}s {verb}"
    first = f"{axes}{list(difference.index)}: {difference.left:.9g} against {difference.right:.9g}"
    rule = CAST_OVERFLOW if difference.overflow else WEIGHTS_DIFFER
    cause = f"{noun}s, once a rewrite is undone" if context else f"{noun}s"
    fault = Fault(rule, f"{amount}{context}, first at {first}.", file, name, fatal=True, cause=cause)
    mismatch = Mismatch(name, difference.index, difference.left, difference.right, difference.count)
    return Compared(mismatches=(mismatch,), faults=(fault,))
