"""Pair up two models, account for every tensor and setting, and compare every value."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.architectures.settings import ESSENTIAL
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import all_zero, is_float
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.rules import PADDING_NOT_ZERO
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rule import Rule
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.proof.hidden_channels import ChannelMap, candidates
from gptqkit.validators.proof.operands import INPUTS, OUTPUTS, Operand, compare, scaled, select_along, sizes_of
from gptqkit.validators.proof.rules import (
    CAST_OVERFLOW,
    SETTING_DIFFERS,
    SETTING_ONE_SIDED,
    TENSOR_UNACCOUNTED,
    WEIGHTS_DIFFER,
)
from gptqkit.validators.proof.sides import Side
from gptqkit.validators.proof.values import Outcome, compare_tensors, measure_loss

# The kinds of rewrite that leave a trace which the proof recognises by itself.
OBSERVABLE = ("fold", "pad", "rescale", "split-groups", "widen", "store-dense", "drop-inert")
_MISMATCHES_KEPT = 100


@dataclass(frozen=True)
class Mismatch:
    """`index` is the first differing element: [k, n] in a module, or the plain index in any other tensor."""

    module: str
    index: tuple[int, ...]
    left: float
    right: float
    count: int


@dataclass(frozen=True)
class Loss:
    module: str
    relative_error: float
    largest_error: float


@dataclass(frozen=True)
class Proof:
    """`modules` and `weights` count what is packed on either side; `tensors` counts the rest."""

    verdict: Literal["equal", "equal after one rounding", "lossy", "different"]
    modules: int
    weights: int
    tensors: int
    settings: int
    largest_error: float
    rewrites: dict[str, int]
    mismatches: tuple[Mismatch, ...]
    losses: tuple[Loss, ...]


class Check(NamedTuple):
    run: Callable[[], None]
    size: int
    needs: list[str]  # the right side's modules and tensors, as it stores them


class Prover:
    """Run every one of `checks`, on any threads, then ask for `proof()`. `lossy` modules are measured instead."""

    def __init__(self, left: Model, right: Model, lossy: Collection[str] = ()) -> None:
        self._sides = Side(left, right), Side(right, left)
        self._left, self._right = (side.model for side in self._sides)
        self._lossy = {roles.standard_name(left.model_type, name) for name in lossy}
        self._lock = threading.Lock()
        self._totals: Counter[str] = Counter()
        self._rewrites: Counter[str] = Counter()
        self._largest_error = 0.0
        self._mismatches: list[Mismatch] = []
        self._losses: list[Loss] = []
        self._unpaired = set(self._left.tensors) | set(self._right.tensors)
        self._padded_keys: set[str | None] = set()
        self.faults: list[Fault] = []
        self.checks = [check._replace(run=partial(self._run, check.run)) for check in self._plan()]
        self._pending = len(self.checks)
        self._compare_settings()

    def proof(self) -> Proof:
        if not self.checks:
            self.faults.append(Fault(TENSOR_UNACCOUNTED, "There is nothing to compare.", fatal=True))
        failed = self._pending or any(fault.is_error for fault in self.faults)
        passed: Literal["equal", "equal after one rounding"] = (
            "equal after one rounding" if self._largest_error else "equal"
        )
        return Proof(
            "different" if failed else "lossy" if self._losses else passed,
            modules=self._totals["modules"],
            weights=self._totals["weights"],
            tensors=self._totals["tensors"],
            settings=self._totals["settings"],
            largest_error=self._largest_error,
            rewrites=dict(sorted(self._rewrites.items())),
            mismatches=tuple(sorted(self._mismatches, key=lambda found: found.module)[:_MISMATCHES_KEPT]),
            losses=tuple(sorted(self._losses, key=lambda loss: -loss.relative_error)),
        )

    def _run(self, check: Callable[[], None]) -> None:
        try:
            check()
        except CheckpointError as error:
            self.faults.extend(error.faults)
        with self._lock:
            self._pending -= 1

    def _fail(self, rule: Rule, message: str, name: str, file: str | None = None) -> None:
        self.faults.append(Fault(rule, message, file, name, fatal=True))

    def _plan(self) -> Iterator[Check]:
        left, right = self._left, self._right
        modules = dict.fromkeys([*left.linears, *right.linears])
        for mlp, other in self._mlp_pairs():
            members = (*mlp.feeders, mlp.down)
            for name in members:
                modules.pop(name, None)
                self._unpaired -= {f"{name}.weight"}
            if mlp.width != other.width:
                self._padded_keys.add(mlp.width_key)
            biases = [f"{name}.bias" for name in mlp.feeders]
            shared = [name for name in biases if name in left.tensors and name in right.tensors]
            self._unpaired -= set(shared)
            yield self._check(partial(self._compare_mlp, mlp, (mlp.width, other.width)), members, shared)
        for name in modules:
            self._unpaired.discard(f"{name}.weight")
            a, b = left.module(name), right.module(name)
            if a is None or b is None:
                if name not in left.unreadable | right.unreadable:
                    self._one_sided(name, a or b)
            elif self._same_sizes(name, a, b):
                yield self._check(partial(self._compare_module, name), (name,), ())
        for name in sorted(self._unpaired):
            if check := self._tensor_check(name):
                yield check

    def _check(self, run: Callable[[], None], modules: Collection[str], tensors: Collection[str]) -> Check:
        right = self._right
        names = [name if name in right.linears else f"{name}.weight" for name in modules] + list(tensors)
        held = (right.linears.get(name) or right.tensors[name] for name in names)
        size = sum(item.spec.packed_bytes if isinstance(item, Linear) else item.nbytes for item in held)
        return Check(run, size, self._sides[1].stored_names(*names))

    def _sizes(self, name: str, module: Linear | Tensor) -> tuple[int, ...]:
        return sizes_of(module, roles.stores_inputs_first(self._left.model_type, name))

    def _same_sizes(self, name: str, a: Linear | Tensor, b: Linear | Tensor) -> bool:
        first, second = self._sizes(name, a), self._sizes(name, b)
        if first != second:
            self._fail(
                WEIGHTS_DIFFER, f"Its [K, N] is {list(first)} in the first and {list(second)} in the second.", name
            )
        elif any(isinstance(side, Tensor) and not is_float(side.dtype) for side in (a, b)):
            self._fail(WEIGHTS_DIFFER, "Its dense weight is not a float tensor.", name)
            return False
        return first == second

    def _one_sided(self, name: str, present: Linear | Tensor | None) -> None:
        first = name in self._left.linears or name in self._left.tensors
        file = present.file if isinstance(present, Tensor) else present.file if present else None
        message = f"It is in the {'first' if first else 'second'} checkpoint and missing from the other."
        self._fail(TENSOR_UNACCOUNTED, message, name, file)

    def _mlp_pairs(self) -> Iterator[tuple[Mlp, Mlp]]:
        """The MLPs that both sides have whole, each with the sizes that its own config gives."""
        left, right = (side.blueprint for side in self._sides)
        others = {mlp.down: mlp for mlp in right.mlps} if right else {}
        for mlp in left.mlps if left else ():
            other = others.get(mlp.down)
            if other and other.feeders == mlp.feeders and self._is_whole(0, mlp) and self._is_whole(1, other):
                hidden = {self._sizes(mlp.down, model.module(mlp.down))[OUTPUTS] for model in (self._left, self._right)}  # type: ignore[arg-type]
                if len(hidden) == 1:
                    yield mlp, other
                    continue
            if other and other.width != mlp.width:
                self._fail(
                    SETTING_DIFFERS,
                    f"The MLP is {mlp.width} wide in one config and {other.width} in the other.",
                    mlp.down,
                    CONFIG,
                )

    def _is_whole(self, position: int, mlp: Mlp) -> bool:
        side = self._sides[position]
        assert side.blueprint is not None
        for name in (*mlp.feeders, mlp.down):
            module, bias = side.model.module(name), side.model.tensors.get(f"{name}.bias")
            expected = side.blueprint.projections[name][:2]
            if module is None or self._sizes(name, module) != expected or (bias and bias.shape != expected[1:]):
                return False
            if isinstance(module, Tensor) and not is_float(module.dtype):
                return False
        return True

    def _operands(self, name: str) -> tuple[Operand, Operand]:
        inputs_first = roles.stores_inputs_first(self._left.model_type, name)
        a, b = self._left.module(name), self._right.module(name)
        assert a is not None and b is not None
        return Operand.load(a, inputs_first), Operand.load(b, inputs_first)

    def _compare_module(self, name: str) -> None:
        self._settle(name, *self._operands(name))

    def _settle(self, name: str, a: Operand, b: Operand, outcome: Outcome | None = None, context: str = "") -> bool:
        """Record one module's result. True if it is equal."""
        if name in self._lossy and isinstance(a.weight, Layer) and isinstance(b.weight, Layer):
            self._losses.append(Loss(name, *measure_loss(a.weight, b.weight)))
            outcome = Outcome()
        outcome = outcome or compare(a, b)
        before, after = self._left.linears.get(name), self._right.linears.get(name)
        packed = before or after
        with self._lock:
            self._totals["modules" if packed else "tensors"] += 1
            self._totals["weights"] += math.prod(packed.spec[1:3]) if packed else 0
            if before and not after:
                self._rewrites["store-dense"] += 1
            elif before and after and name not in self._lossy:
                changes = {"widen": after.spec.bits > before.spec.bits, "split-groups": _finer(before, after)}
                self._rewrites.update(kind for kind, changed in changes.items() if changed)
        held = self._right.module(name)
        file = held.file if isinstance(held, Tensor) else held.file if held else None
        return self._record(name, file, outcome, "weight", "[k, n] = ", context)

    def _record(
        self, name: str, file: str | None, outcome: Outcome, noun: str, axes: str = "", context: str = ""
    ) -> bool:
        with self._lock:
            self._largest_error = max(self._largest_error, 0.0 if outcome.count else outcome.rounding_error)
        if not outcome.count:
            return True
        self._mismatches.append(Mismatch(name, outcome.index, outcome.left, outcome.right, outcome.count))
        verb = "overflow" if outcome.overflow else "differ"
        amount = f"1 {noun} {verb}s" if outcome.count == 1 else f"{outcome.count:,} {noun}s {verb}"
        message = (
            f"{amount}{context}, first at {axes}{list(outcome.index)}: {outcome.left:.9g} against {outcome.right:.9g}."
        )
        self._fail(CAST_OVERFLOW if outcome.overflow else WEIGHTS_DIFFER, message, name, file)
        return False

    def _compare_mlp(self, mlp: Mlp, widths: tuple[int, int]) -> None:
        mapping = self._compare_down(mlp, widths)
        copies = roles.copies_in(mlp.feeders[0])
        for name in mlp.feeders:
            operands = list(self._operands(name))
            biases = [model.tensors.get(f"{name}.bias") for model in (self._left, self._right)]
            context = ""
            if mapping:
                at, context = (
                    int(not mapping.left_is_rewritten),
                    f" after undoing {mlp.down}'s {' and '.join(mapping.rewrites)}",
                )
                factors = mapping.up_factors(copies) if name == mlp.feeders[-1] else None
                bias, padding = biases[at], mapping.padding(copies)
                if not operands[at].is_zero_at(OUTPUTS, padding) or (bias and not all_zero(bias.read()[padding])):
                    self._fail(PADDING_NOT_ZERO, "The outputs that pad the MLP are not all zero.", name)
                operands[at] = operands[at].select(OUTPUTS, mapping.kept(copies))
                if bias:
                    biases[at] = bias = select_along(bias, mapping.kept(copies), 0)
                if factors is not None:
                    operands[at], biases[at] = operands[at].scale_outputs(factors), bias and scaled(bias, factors)
            self._settle(name, *operands, context=context)  # type: ignore[arg-type, misc]
            if biases[0] and biases[1]:
                self._compare_tensor(f"{name}.bias", biases[0], biases[1], context)

    def _compare_down(self, mlp: Mlp, widths: tuple[int, int]) -> ChannelMap | None:
        """Settle the down projection under the mapping that explains it best, and return that."""
        a, b = self._operands(mlp.down)
        best: tuple[Outcome, ChannelMap | None] | None = None

        def attempts() -> Iterator[tuple[Outcome, ChannelMap | None]]:
            rewritten = (
                (compare(restored, b) if mapping.left_is_rewritten else compare(a, restored), mapping)
                for mapping, restored in candidates(a, b, widths, mlp.gated)
            )
            first, second = self._left.linears.get(mlp.down), self._right.linears.get(mlp.down)
            likely_folded = first and second and first.spec.act_order != second.spec.act_order
            yield from rewritten if likely_folded else ()
            if widths[0] == widths[1]:
                yield Outcome() if mlp.down in self._lossy else compare(a, b), None
            yield from rewritten

        for attempt in attempts():
            best = attempt if best is None or attempt[0].count < best[0].count else best
            if not attempt[0].count:
                break
        assert best is not None
        outcome, mapping = best
        if mapping:
            with self._lock:
                self._rewrites.update(mapping.rewrites)
            if not (a if mapping.left_is_rewritten else b).is_zero_at(INPUTS, mapping.padding()):
                self._fail(PADDING_NOT_ZERO, "The inputs that pad the MLP are not all zero.", mlp.down)
        self._settle(mlp.down, a, b, outcome)
        return mapping

    def _tensor_check(self, name: str) -> Check | None:
        a, b = self._left.tensors.get(name), self._right.tensors.get(name)
        if a and b:
            if a.shape == b.shape:
                return self._check(partial(self._compare_tensor, name, a, b), (), (name,))
            self._fail(WEIGHTS_DIFFER, f"Its shape is {list(a.shape)} against {list(b.shape)}.", name, b.file)
            return None
        present, absent_from = (a, self._sides[1]) if a else (b, self._sides[0])
        assert present is not None
        blueprint, (module, _, part) = absent_from.blueprint, name.rpartition(".")
        needs = [] if a else [name]
        if blueprint and part == "bias" and blueprint.lacks_bias(module):
            return self._check(partial(self._prove_zero, name, present), (), needs)
        if blueprint and name.endswith("rotary_emb.inv_freq"):
            return self._check(partial(self._dropped, name), (), needs)
        embedding = absent_from.model.tensors.get(blueprint.embedding) if blueprint and blueprint.tied else None
        if (
            blueprint
            and embedding
            and (module, part) == (blueprint.head, "weight")
            and embedding.shape == present.shape
        ):
            pair = (present, embedding) if a else (embedding, present)
            return self._check(partial(self._compare_tensor, name, *pair), (), needs or [blueprint.embedding])
        self._one_sided(name, present)
        return None

    def _compare_tensor(self, name: str, a: Tensor, b: Tensor, context: str = "") -> None:
        self._record(name, b.file, compare_tensors(a, b), "value", context=context)
        with self._lock:
            self._totals["tensors"] += 1

    def _prove_zero(self, name: str, bias: Tensor) -> None:
        if all_zero(bias.read()):
            self._dropped(name)
        else:
            self._one_sided(name, bias)

    def _dropped(self, name: str) -> None:
        if name in self._left.tensors:
            with self._lock:
                self._rewrites["drop-inert"] += 1

    def _compare_settings(self) -> None:
        first, second = self._left.config.effective, self._right.config.effective
        for key in sorted((first.keys() | second.keys()) - self._padded_keys):
            a, b = first.get(key), second.get(key)
            self._totals["settings"] += 1
            if a == b or (a != a and b != b):
                continue
            weighty = (a is not None and b is not None) or roles.leaf(key) in ESSENTIAL or "rope_scaling." in key
            shown = ["absent" if value is None else str(value)[:80] for value in (a, b)]
            message = f"`{key}` is {shown[0]} in the first checkpoint and {shown[1]} in the second."
            self.faults.append(Fault(SETTING_DIFFERS if weighty else SETTING_ONE_SIDED, message, CONFIG, fatal=weighty))


def _finer(before: Linear, after: Linear) -> bool:
    sizes = [linear.spec.group_size for linear in (before, after)]
    return 0 < sizes[1] < (before.spec.inputs if sizes[0] == -1 else min(sizes[0], before.spec.inputs))
