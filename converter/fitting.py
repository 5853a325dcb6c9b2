"""Find the smallest exact rewrites that make a model meet a layout's or an engine's demands."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gptqkit.converter.rewrites import floats, mlp, scheme
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.gptq_config import dense_modules
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.model import Linear
from gptqkit.formats.rule import Rule


@dataclass(frozen=True)
class Demands:
    """`refusals` may depend on a module's name only through its `roles.wildcard`."""

    refusals: Callable[[str, Spec], list[Reason]]
    refusal: str  # how a message begins
    tp: int = 1
    uniform: bool = False  # one bit width and group size throughout
    fused_alike: bool = False  # the parts of a fused layer, and a block's experts, share them and are all packed
    must_be_dense: Callable[[str, Spec], bool] = lambda name, spec: False
    rule: Rule = LAYOUT_UNSUPPORTED
    dense_by_kind: bool = False  # a kind of module that is dense in one layer is dense in all


def with_fused_parts(draft: Draft, modules: set[str]) -> list[str]:
    """These modules and the packed ones that engines join with any of them."""
    served = set(map(roles.served_name, modules))
    return [name for name in draft.model.linears if roles.served_name(name) in served]


def fit(draft: Draft, demands: Demands) -> tuple[Draft, list[Fault]]:
    """A rewritten copy of the draft, and the reasons why it still does not fit, if it does not."""
    draft = draft.copy()
    linears = draft.model.linears
    floats.store_dense(
        draft, [name for name, x in linears.items() if demands.must_be_dense(name, x.spec)], "kept dense there"
    )
    if demands.fused_alike:
        floats.store_dense(draft, with_fused_parts(draft, set(dense_modules(draft.model))), "fused with a dense module")
    if demands.dense_by_kind:
        kinds = set(map(roles.wildcard, dense_modules(draft.model)))
        floats.store_dense(draft, [name for name in linears if roles.wildcard(name) in kinds], "dense in another layer")
    options = [_with_schemes(draft, demands)]
    if options[0][1] or any(rewrite.kind == "split-groups" for rewrite in options[0][0].rewrites):
        for multiple in (128, 64, 32):
            padded = draft.copy()
            if mlp.pad(padded, multiple * demands.tp):
                options.append(_with_schemes(padded, demands))
    fitting = [option for option in options if not option[1]]
    return min(fitting, key=lambda option: option[0].size) if fitting else options[0]


def _with_schemes(draft: Draft, demands: Demands) -> tuple[Draft, list[Fault]]:
    draft, faults = draft.copy(), []
    tied: dict[Hashable, list[Linear]] = {}
    for name, linear in draft.model.linears.items():
        # Parts that agree in the source must still agree in the output.
        own = () if demands.fused_alike else (linear.spec.bits, linear.spec.group_size)
        tied.setdefault(None if demands.uniform else (roles.served_name(name), own), []).append(linear)
    accepted: dict[tuple[str, Spec], dict[tuple[int, int], Spec]] = {}

    def choices(linear: Linear) -> dict[tuple[int, int], Spec]:
        key = roles.wildcard(linear.name), linear.spec
        if key not in accepted:
            accepted[key] = {}
            for spec in scheme.variants(linear.spec):
                if not demands.refusals(linear.name, spec):
                    accepted[key].setdefault((spec.bits, spec.group_size), spec)
        return accepted[key]

    for members in tied.values():
        tables = [choices(linear) for linear in members]
        common = [key for key in tables[0] if all(key in table for table in tables)]
        if not common:
            faults += _refusals(members, tables, demands)
            continue
        key = (
            min(common, key=lambda key: sum(table[key].packed_bytes for table in tables)) if members[1:] else common[0]
        )
        for linear, table in zip(members, tables, strict=True):
            if table[key] != linear.spec:
                draft.model.linears[linear.name] = scheme.with_spec(linear, table[key])
                for kind, detail in scheme.changes(linear.spec, table[key]).items():
                    draft.note(kind, detail)
    return draft, faults


def _refusals(members: list[Linear], tables: list[dict[tuple[int, int], Spec]], demands: Demands) -> list[Fault]:
    faults = []
    for linear, table in zip(members, tables, strict=True):
        if not table:
            own = demands.refusals(linear.name, linear.spec._replace(word_bits=32))
            # Name what no rewrite cures, not what one would.
            others = [demands.refusals(linear.name, spec) for spec in scheme.variants(linear.spec)]
            stubborn = min((reasons for reasons in others if set(reasons) <= set(own)), key=len, default=own)
            faults += [linear.fault(demands.rule, f"{demands.refusal}: {reason}.", fatal=True) for reason in stubborn]
    message = f"{demands.refusal}: it must share its bits and group size with others, and none suits all."
    return faults or [members[0].fault(demands.rule, message, fatal=True)]
