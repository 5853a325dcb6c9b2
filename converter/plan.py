"""Decide, before a byte is written, what the output will be or why there can be none."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from gptqkit.converter.fitting import Demands, fit, with_fused_parts
from gptqkit.converter.rewrites import floats, mlp, tidy
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Limit, Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.model import Model
from gptqkit.formats.quantization_config import QuantizationConfig, normalise
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target, dotted
from gptqkit.validators.engines.verdict import PROFILES, Verdict, judge, objections_to, parse_target

ACT_ORDER_MODES = ("plugin", "dense", "requantize")
PLUGIN_ENGINE = "vllm+gptqkit"
_NO_REWRITE = "No exact rewrite avoids this. Try another engine, version, GPU or TP size, or `--to dense`."
_MODE_COSTS = {
    "plugin": "exact; served by vLLM with gptqkit installed",
    "dense": "equal after one rounding",
    "requantize": "lossy, to in-order 8 bits",
}


@dataclass(frozen=True)
class Choice:
    """One way to serve an act-order model, with the size of its weights."""

    act_order: str
    bytes: int
    cost: str


@dataclass
class Plan:
    """It is a refusal if any of `faults` is an error."""

    draft: Draft
    layout: Layout
    faults: list[Fault]
    target: Target | None = None
    verdict: Verdict | None = None
    choices: list[Choice] = field(default_factory=list)

    @property
    def refused(self) -> bool:
        return any(fault.is_error for fault in self.faults)


def plan_layout(draft: Draft, layout: Layout, tp: int, dtype: DType | None) -> Plan:
    model = draft.model
    if layout.name in ("dense", "turbomind"):
        tidy.restore_names(draft)
    if layout.name == "dense":
        floats.store_dense(draft, list(model.linears), "every packed module", dtype or model.dtype)
        tidy.fuse_gate_up(draft)
        return Plan(draft, layout, [])
    if not model.linears:
        message = "The checkpoint has no packed module, and gptqkit does not quantize."
        return Plan(draft, layout, [Fault(LAYOUT_UNSUPPORTED, message, fix="Give a quantized checkpoint.", fatal=True)])
    splits_itself = layout.name == "turbomind"

    def refusals(name: str, spec: Spec) -> list[Reason]:
        reasons = layout.module_refusals(name, spec)
        step = max(spec.group_size, 32)
        if tp > 1 and not splits_itself and roles.split_of(name) == "row" and spec.inputs % (tp * step):
            text = f"{tp} ranks would cut its {spec.inputs} inputs inside a group of {step}"
            return [*reasons, Reason(Limit.CUT_BY_RANKS, text)]
        return reasons

    def must_be_dense(name: str, spec: Spec) -> bool:
        return layout.dense_head and (roles.is_head(name) or roles.is_router(name))

    refusal = f"The {layout.name} layout cannot take this layer"
    demands = Demands(refusals, refusal, tp, layout.uniform, must_be_dense=must_be_dense)
    fitted, faults = fit(draft, demands)
    if any(map(_is_about_order, faults)):
        mlp.fold(draft, mlp.foldable(draft).values())
        fitted, faults = fit(draft, demands)
        fix = "`gptqkit convert SRC DST --for ENGINE` lists the ways to serve act-order where it is refused."
        faults = [replace(fault, fix=fix) if _is_about_order(fault) else fault for fault in faults]
    return Plan(fitted, layout, layout.model_refusals(fitted.model, tp) + faults)


def _is_about_order(fault: Fault) -> bool:
    return fault.message.endswith("act-order.")


def plan_engine(draft: Draft, target: Target, mode: str | None, dtype: DType | None) -> Plan:
    """The smallest output that the engine serves. `mode` is the user's choice for act-order that it would refuse."""
    tidy.restore_names(draft)
    plain = LAYOUTS["gptq" if draft.model.linears else "dense"]
    if closed := PROFILES[target.engine](ModelSummary(as_written(draft.model, plain), None), target).cannot_open():
        message = f"{target} refuses it in any form: {closed.reason} ({closed.source})."
        return Plan(draft, plain, [Fault(closed.rule, message, CONFIG, fix=_NO_REWRITE, fatal=True)], target)
    if mode == "plugin":
        return _with_mode(draft, target, mode, dtype)
    plan = _best_layout(draft, target)
    if not plan.refused or not _minds_act_order(draft, target):
        return plan
    folded = draft.copy()
    mlp.fold(folded, mlp.foldable(folded).values())
    if not (attempt := _best_layout(folded, target)).refused:
        return attempt
    if mode:
        return _with_mode(draft, target, mode, dtype)
    modes = [mode for mode in ACT_ORDER_MODES if mode != "plugin" or target.engine.startswith("vllm")]
    options = {mode: _with_mode(draft, target, mode, dtype) for mode in modes}
    plan.choices = [Choice(mode, x.draft.size, _MODE_COSTS[mode]) for mode, x in options.items() if not x.refused]
    if not plan.choices:
        return options["dense"]
    ways = "; ".join(f"--act-order {x.act_order} ({x.bytes / 1e6:,.1f} MB, {x.cost})" for x in plan.choices)
    message = f"The rows are in act-order, which {target} cannot serve as it is, and no exact rewrite removes it all."
    fix = f"Choose one, against {draft.size / 1e6:,.1f} MB now: {ways}."
    return replace(plan, faults=[Fault(ACT_ORDER_UNSUPPORTED, message, CONFIG, fix=fix, fatal=True)])


def _minds_act_order(draft: Draft, target: Target) -> bool:
    if not any(linear.spec.act_order for linear in draft.model.linears.values()):
        return False
    summary = ModelSummary(as_written(draft.model, LAYOUTS["gptq"]), draft.blueprint)
    return any(objection.rule == ACT_ORDER_UNSUPPORTED for objection, _ in objections_to(summary, target))


def _with_mode(source: Draft, target: Target, mode: str, dtype: DType | None) -> Plan:
    draft = source.copy()
    linears, foldable = draft.model.linears, mlp.foldable(draft)
    stubborn = {name for name, linear in linears.items() if linear.spec.act_order and name not in foldable}
    dense = with_fused_parts(draft, stubborn) if mode == "dense" else []
    mlp.fold(draft, [foldable[name] for name in sorted(foldable.keys() - set(dense))])
    floats.store_dense(draft, dense, "act-order modules that do not fold", dtype)
    if mode == "requantize":
        floats.requantize(draft, [name for name in linears if name in stubborn])
    if mode == "plugin" and target.engine != PLUGIN_ENGINE:
        named = f"@{dotted(target.version)}" if target.version_from == "named" else ""
        target = parse_target(PLUGIN_ENGINE + named, target.gpu.name, target.tp)
    return _best_layout(draft, target)


def _best_layout(draft: Draft, target: Target) -> Plan:
    plans = list(_layout_plans(draft, target))
    # Equal sizes go to the fewest rewrites, and then to the order of the layouts, in which the source's own is first.
    for plan in sorted(
        (plan for plan in plans if not plan.refused), key=lambda x: (x.draft.size, len(x.draft.rewrites))
    ):
        model = as_written(plan.draft.model, plan.layout)
        plan.verdict, faults = judge(ModelSummary(model, plan.draft.blueprint), target)
        plan.faults += [replace(fault, fatal=True, fix=_NO_REWRITE) if fault.is_error else fault for fault in faults]
        if not plan.refused:
            return plan
    # The layout that came closest names the real limit, and not one that another layout avoids.
    return min(plans, key=lambda plan: (not plan.verdict, len(plan.faults)))


def _layout_plans(draft: Draft, target: Target) -> Iterator[Plan]:
    kind, summary = PROFILES[target.engine], ModelSummary(draft.model, draft.blueprint)
    names = kind(summary, target).layouts if draft.model.linears else ("dense",)
    for name in sorted(names, key=lambda name: name != draft.model.layout.name):
        layout, profile = LAYOUTS[name], kind(summary, target, LAYOUTS[name])

        demands = Demands(
            partial(_engine_refusals, profile, layout),
            f"{target} cannot serve it",
            target.tp,
            profile.uniform or layout.uniform,
            profile.fuses,
            profile.must_be_dense,
            SCHEME_UNSUPPORTED,
            profile.dense_by_kind,
        )
        fitted, faults = fit(draft, demands)
        tidy.fuse_gate_up(fitted)
        if summary.needs_rope_parameters and not profile.knows_rope_parameters:
            tidy.add_legacy_rope(fitted)
        layout = layout if fitted.model.linears else LAYOUTS["dense"]
        yield Plan(fitted, layout, [replace(fault, fix=_NO_REWRITE) for fault in faults], target)


def _engine_refusals(profile: Profile, layout: Layout, module: str, spec: Spec) -> list[Reason]:
    reasons = [
        Reason(objection.limit, objection.reason)
        for objection in profile.check_layer(module, spec)
        if objection.status != "served"
    ]
    return reasons or layout.module_refusals(module, spec) or profile.avoids(module, spec)


def as_written(model: Model, layout: Layout) -> Model:
    """The model as a reader would find it once written."""
    settings = layout.quantization_config(model)
    label = QuantizationConfig(
        normalise(settings, CONFIG), {CONFIG: settings} if settings else {}, model.quantization.producer
    )
    files = {"model.safetensors": {"format": "pt"}}
    return replace(model, layout=layout, quantization=label, weight_files=files, faults=[], zero_rule=None)
