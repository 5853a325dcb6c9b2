"""Find the smallest exact rewrites that make a model meet a layout's or an engine's demands."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from gptqkit.converter.rewrites import scheme
from gptqkit.converter.rewrites.cast import cast_scales
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.pad import pad
from gptqkit.converter.rewrites.store_dense import store_dense, with_fused_parts
from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Limit, Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.dense_modules import dense_modules
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.rule import Rule

# The multiples to which each rank's share of an MLP may be padded: the group sizes that most kernels take.
_PADDING_MULTIPLES = (128, 64, 32)

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a layout or an engine asks of a model."""

    # Why a module cannot have a spec. It may depend on the module's name only through `roles.wildcard`.
    refusals: Callable[[str, Spec], list[Reason]]
    must_be_dense: Callable[[str, Spec], bool]
    rule: Rule  # of the faults for what does not fit
    preamble: str  # how their messages begin
    fix: str | None = None  # what they advise, in place of their rule's
    tp: int
    uniform: bool  # one bit width and group size throughout
    fused_alike: bool = False  # the parts of a fused layer, and a block's experts, share them and are all packed
    dense_by_kind: bool = False  # a kind of module that is dense in one layer is dense in all


class Misfit(NamedTuple):
    """A module that no exact rewrite makes fit, with the limit that stands in its way."""

    fault: Fault
    limit: Limit


class Fit(NamedTuple):
    """A rewritten draft. It meets the demands if there are no misfits."""

    draft: Draft
    misfits: list[Misfit]


class _Setting(NamedTuple):
    """The part of a spec that tied modules must share."""

    bits: int
    group_size: int


# The specs that a module may take: the least changed one for each setting, the smallest first.
_Options: TypeAlias = dict[_Setting, Spec]


def fit(draft: Draft, demands: Demands) -> Fit:
    """Rewrite the draft to meet the demands, at the smallest size."""
    draft = _with_dense_modules(draft, demands)
    unpadded = _cast_and_fit(draft, demands)
    # Finer groups cost scales, so padding may be smaller even where they fit.
    if not unpadded.misfits and not unpadded.draft.has(RewriteKind.SPLIT_GROUPS):
        return unpadded
    attempts = [unpadded]
    for multiple in _PADDING_MULTIPLES:
        if padded := pad(draft, multiple * demands.tp):
            attempts.append(_cast_and_fit(padded, demands))
    fitting = [attempt for attempt in attempts if not attempt.misfits]
    return min(fitting, key=lambda attempt: attempt.draft.size, default=unpadded)


def _with_dense_modules(draft: Draft, demands: Demands) -> Draft:
    """Store dense every module that may not stay packed."""
    names = [name for name, linear in draft.model.linears.items() if demands.must_be_dense(name, linear.spec)]
    draft = store_dense(draft, names, "kept dense there")
    if demands.fused_alike:
        names = with_fused_parts(draft.model, dense_modules(draft.model))
        draft = store_dense(draft, names, "fused with a dense module")
    if demands.dense_by_kind:
        dense_wildcards = {roles.wildcard(name) for name in dense_modules(draft.model)}
        names = [name for name in draft.model.linears if roles.wildcard(name) in dense_wildcards]
        draft = store_dense(draft, names, "dense in another layer")
    return draft


def _cast_and_fit(draft: Draft, demands: Demands) -> Fit:
    """Give the scales the float type that was asked for, and fit the specs."""
    fitted = _fit_specs(cast_scales(draft), demands)
    if draft.dtype is None:
        return fitted
    # Where a kernel needs scales of its own type, to cast them on the way would be a second rounding.
    overruled = {name for name, linear in fitted.draft.model.linears.items() if linear.spec.scale_dtype != draft.dtype}
    if overruled <= draft.lossy:
        return fitted
    return _fit_specs(cast_scales(draft, exempt=overruled), demands)


def _fit_specs(draft: Draft, demands: Demands) -> Fit:
    """Give each set of tied modules the smallest specs that hold their weights and are accepted."""
    options_of = _once_for_each_kind(_options_of, demands)
    incurable_reasons = _once_for_each_kind(_incurable_reasons, demands)
    replacements = {}
    changes: Counter[tuple[RewriteKind, str]] = Counter()
    misfits = []
    for members in _tied_modules(draft.model, demands):
        options = list(map(options_of, members))
        setting = _best_shared_setting(options)
        if setting is None:
            misfits += _misfits_among(members, options, incurable_reasons, demands)
            continue
        for linear, own in zip(members, options, strict=True):
            spec = own[setting]
            if spec != linear.spec:
                replacements[linear.name] = scheme.with_spec(linear, spec)
                for kind, detail in scheme.changes(linear.spec, spec).items():
                    changes[RewriteKind(kind), detail] += 1
    draft = draft.replacing(replacements)
    for (done, detail), count in changes.items():
        draft = draft.noting(done, detail, count)
    return Fit(draft, misfits)


def _tied_modules(model: Model, demands: Demands) -> list[list[Linear]]:
    """The packed modules, in sets that must share their bits and group size."""
    sets: dict[Hashable, list[Linear]] = defaultdict(list)
    for name, linear in model.linears.items():
        if demands.uniform:
            sets[None].append(linear)
        elif demands.fused_alike:
            sets[roles.served_name(name)].append(linear)
        else:
            # Parts that agree in the source must still agree in the output.
            sets[roles.served_name(name), linear.spec.bits, linear.spec.group_size].append(linear)
    return list(sets.values())


def _once_for_each_kind(work_out: Callable[[Linear, Demands], Result], demands: Demands) -> Callable[[Linear], Result]:
    """Remember what follows from a module's refusals. Thousands of experts are alike, so one answers for all."""
    known: dict[tuple[str, Spec], Result] = {}

    def remembering(linear: Linear) -> Result:
        kind = (roles.wildcard(linear.name), linear.spec)
        if kind not in known:
            known[kind] = work_out(linear, demands)
        return known[kind]

    return remembering


def _options_of(linear: Linear, demands: Demands) -> _Options:
    options: _Options = {}
    for spec in scheme.variants(linear.spec):
        if not demands.refusals(linear.name, spec):
            options.setdefault(_Setting(spec.bits, spec.group_size), spec)
    return options


def _best_shared_setting(members: list[_Options]) -> _Setting | None:
    """The setting that all the tied modules can take in the fewest bytes, if there is one."""
    # Like modules share one dictionary of options, so a block of experts has only a few to look at.
    kinds = {id(options): options for options in members}
    counts = Counter(map(id, members))
    shared = [setting for setting in members[0] if all(setting in options for options in kinds.values())]
    if not shared:
        return None
    if len(members) == 1:
        return shared[0]  # a module's own order of preference also puts exact specs before casts
    return min(shared, key=lambda setting: sum(kinds[kind][setting].packed_bytes * counts[kind] for kind in kinds))


def _misfits_among(
    members: list[Linear], options: list[_Options], reasons_of: Callable[[Linear], list[Reason]], demands: Demands
) -> list[Misfit]:
    """Explain why tied modules have no setting in common."""
    unfit = [linear for linear, own in zip(members, options, strict=True) if not own]
    misfits = [_misfit(linear, reason, demands) for linear in unfit for reason in reasons_of(linear)]
    if misfits:
        return misfits
    reason = Reason(Limit.OTHER, "it must share its bits and group size with others, and none suits all")
    return [_misfit(members[0], reason, demands)]


def _incurable_reasons(linear: Linear, demands: Demands) -> list[Reason]:
    """The reasons for refusing the module, without those that a rewrite would cure."""
    # Any output has 32-bit words, whatever the source had.
    reasons = demands.refusals(linear.name, linear.spec._replace(word_bits=32))
    obstacles = {_obstacle(reason) for reason in reasons}
    fewest = obstacles
    for spec in scheme.variants(linear.spec):
        remaining = {_obstacle(reason) for reason in demands.refusals(linear.name, spec)}
        if remaining <= obstacles and len(remaining) < len(fewest):
            fewest = remaining
    return [reason for reason in reasons if _obstacle(reason) in fewest]


def _obstacle(reason: Reason) -> str:
    """What tells one reason from another: its limit, or its text if it names none."""
    if reason.limit is Limit.OTHER:
        return reason.text
    return reason.limit.name


def _misfit(linear: Linear, reason: Reason, demands: Demands) -> Misfit:
    message = f"{demands.preamble}: {reason.text}."
    data = {"limit": reason.limit}
    fault = linear.fault(demands.rule, message, fix=demands.fix, fatal=True, cause=_obstacle(reason), data=data)
    return Misfit(fault, reason.limit)
