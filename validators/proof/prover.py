"""Plan the checks that account for every tensor of two models, and draw the verdict from their results."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.model import Model, bound
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.validators.findings import Policy, in_place_order
from gptqkit.validators.proof.inert import inertness_check
from gptqkit.validators.proof.mlp import MlpPair, compare_mlp, pair_mlps
from gptqkit.validators.proof.modules import (
    compare_module,
    compare_tensor,
    one_sided,
    read_differently,
    why_not_comparable,
)
from gptqkit.validators.proof.pair import Pair, pair_up
from gptqkit.validators.proof.quantization import check_rewrites_under_keys, compare_quantization
from gptqkit.validators.proof.records import Check, Compared, Proof, ProofVerdict, combined
from gptqkit.validators.proof.rules import TENSOR_UNACCOUNTED, WEIGHTS_DIFFER
from gptqkit.validators.proof.settings import compare_settings

_MISMATCHES_KEPT = 100


@dataclass(frozen=True)
class ProofPlan:
    """The checks that read values, and what the headers and configs have already shown."""

    checks: list[Check]
    settings: int  # how many were compared
    faults: tuple[Fault, ...]
    unknown_keys: tuple[UnknownKey, ...]  # the right side's, which a rewrite may rob of their meaning
    rewrites: tuple[RewriteKind, ...] = ()  # those that the names show


class ProofResult(NamedTuple):
    proof: Proof
    faults: list[Fault]


def plan_proof(left: Model, right: Model, lossy: Collection[str] = ()) -> ProofPlan:
    """Give every module and tensor of either model a check or a fault. It reads no values.

    The modules named in `lossy` are measured instead of compared.
    """
    pair = pair_up(left, right, lossy)
    mlps, mlp_faults = pair_mlps(pair)
    in_mlps = {name for mlp in mlps for name in mlp.left.modules}
    packed = chain(pair.left.model.linears, pair.right.model.linears, pair.left.divisors, pair.right.divisors)
    other_modules = dict.fromkeys([name for name in packed if name not in in_mlps])
    tensors = pair.left.model.tensors.keys() | pair.right.model.tensors.keys()
    weights = {name for name in tensors if _is_weight_among(name, in_mlps) or _is_weight_among(name, other_modules)}
    other_tensors = tensors - weights - {name for mlp in mlps for name in mlp.biases}

    steps: list[Check | Fault | None] = [*mlp_faults, *read_differently(pair)]
    steps += [_plan_mlp(pair, mlp) for mlp in mlps]
    steps += [_plan_module(pair, name) for name in other_modules]
    steps += [_plan_tensor(pair, name) for name in sorted(other_tensors)]
    checks = [step for step in steps if isinstance(step, Check)]
    faults = [step for step in steps if isinstance(step, Fault)]

    padded = {mlp.left.width_key for mlp in mlps if mlp.left.width_key and mlp.left.width != mlp.right.width}
    settings = compare_settings(left.config, right.config, padded)
    faults += settings.faults
    faults += compare_quantization(left, right)
    if not checks:
        faults.append(Fault(TENSOR_UNACCOUNTED, "There is nothing to compare.", fatal=True, cause="no tensors"))
    rewrites = (RewriteKind.STACK_EXPERTS,) * pair.right.stacked_layers
    return ProofPlan(checks, settings.total, tuple(faults), right.quantization.unknown_keys, rewrites)


def conclude(plan: ProofPlan, results: Sequence[Compared], policy: Policy) -> ProofResult:
    """Draw the verdict, and give the faults that count.

    It is "different" unless every check has a result and no error counts. To ignore a difference lets the command
    pass, but it never earns "equal".
    """
    total = combined([*results, Compared(rewrites=plan.rewrites)])
    under_keys = check_rewrites_under_keys(plan.unknown_keys, total.rewrites)
    found = in_place_order([*plan.faults, *total.faults, *under_keys])
    faults = policy.apply(found)
    failed = len(results) != len(plan.checks) or any(fault.is_error for fault in faults)
    unsettled = [] if failed else [_subject(fault) for fault in found if fault.is_error or fault.rule.withholds_proof]
    rewrites = Counter(kind.value for kind in total.rewrites)
    mismatches = sorted(total.mismatches, key=lambda mismatch: mismatch.module)
    proof = Proof(
        verdict=_verdict(total, failed, bool(unsettled)),
        modules=total.modules,
        weights=total.weights,
        tensors=total.tensors,
        settings=plan.settings,
        largest_error=total.largest_error,
        rewrites=dict(sorted(rewrites.items())),
        mismatches=tuple(mismatches[:_MISMATCHES_KEPT]),
        losses=tuple(sorted(total.losses, key=lambda loss: -loss.relative_error)),
        unsettled=tuple(dict.fromkeys(unsettled)),
    )
    return ProofResult(proof, faults)


def _subject(fault: Fault) -> str:
    """The setting, tensor or file that a fault is about."""
    return str(fault.data.get("key") or fault.tensor or fault.file)


def _verdict(total: Compared, failed: bool, unsettled: bool) -> ProofVerdict:
    if failed:
        return "different"
    if total.losses:
        return "lossy"
    if unsettled:
        return "tensors equal"
    if total.largest_error:
        return "equal after one rounding"
    return "equal"


def _is_weight_among(tensor: str, modules: Collection[str]) -> bool:
    """Whether the tensor is the dense weight of one of these modules."""
    return tensor.endswith(".weight") and tensor.removesuffix(".weight") in modules


def _plan_mlp(pair: Pair, mlps: MlpPair) -> Check:
    return _check(pair, partial(compare_mlp, pair, mlps), mlps.left.modules, mlps.biases)


def _plan_module(pair: Pair, name: str) -> Check | Fault | None:
    """The step for a module that is packed or has activation scales. None if its reader has already reported it."""
    left = pair.left.model.module(name)
    right = pair.right.model.module(name)
    if left and right:
        fault = why_not_comparable(pair, name, left, right)
        return fault or _check(pair, partial(compare_module, pair, name), modules=[name])
    if name in pair.left.model.unreadable or name in pair.right.model.unreadable:
        return None
    present = left or right
    assert present is not None
    return one_sided(name, present.file, in_left=left is not None)


def _plan_tensor(pair: Pair, name: str) -> Check | Fault:
    left = pair.left.model.tensors.get(name)
    right = pair.right.model.tensors.get(name)
    if left and right:
        if left.shape == right.shape:
            return _check(pair, partial(compare_tensor, name, left, right), tensors=[name])
        message = f"The tensor's shape is {list(left.shape)} against {list(right.shape)}."
        return Fault(WEIGHTS_DIFFER, message, right.file, name, fatal=True, cause="shape")
    present = left or right
    assert present is not None
    if inertness := inertness_check(pair, name, present, in_left=left is not None):
        return _check(pair, inertness.run, tensors=inertness.reads)
    return one_sided(name, present.file, in_left=left is not None)


def _check(pair: Pair, run: Callable[[], Compared], modules: Sequence[str] = (), tensors: Iterable[str] = ()) -> Check:
    """A check that reads these modules and tensors of the right side."""
    right = pair.right.model
    packed = []
    dense = list(tensors)
    size = held = 0
    for name in modules:
        if linear := right.linears.get(name):
            packed.append(name)
            size += linear.spec.packed_bytes
        else:
            dense.append(f"{name}.weight")
        if linear := pair.left.model.linears.get(name, linear):
            held = max(held, linear.spec.packed_bytes)
    for name in dense:
        size += right.tensors[name].nbytes
    return Check(bound(_guarded, run), size, [pair.right.stored_name(name) for name in packed + dense], held)


def _guarded(run: Callable[[], Compared]) -> Compared:
    """Values that cannot be decoded fail their own check, and let the others go on."""
    try:
        return run()
    except CheckpointError as error:
        return Compared(faults=error.faults)
