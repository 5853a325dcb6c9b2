"""Plan `convert --to`: the exact rewrites that let one layout hold the model."""

from dataclasses import replace
from functools import partial

from gptqkit.converter.fitting import Demands, Misfit, fit
from gptqkit.converter.plan import Plan
from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.fold import fold, foldable
from gptqkit.converter.rewrites.rename import fuse_gate_up, restore_names
from gptqkit.converter.rewrites.stack_experts import stack_experts
from gptqkit.converter.rewrites.store_dense import store_dense, store_unfit_embeddings
from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import DType
from gptqkit.formats.faults import Fault
from gptqkit.formats.kernels.reasons import Limit, Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED

# At any bit width, this many rows fill whole words. Ranks can cut a module no finer.
_FEWEST_ROWS_PER_RANK = 32
_FIX_FOR_ACT_ORDER = "`gptqkit inspect SRC` lists the conversions by which each engine serves act-order."


def plan_layout(draft: Draft, layout: Layout, tp: int, dtype: DType | None) -> Plan:
    """Fit the model to the layout, so that `tp` ranks can share it."""
    if not layout.is_packed:
        return _plan_dense(draft, layout, dtype)
    if layout.is_workspace:
        draft = restore_names(draft)
    if not draft.model.linears:
        message = "The checkpoint has no packed module, and gptqkit does not quantize."
        fix = "Give a quantized checkpoint."
        return Plan(draft, layout, (Fault(LAYOUT_UNSUPPORTED, message, fix=fix, fatal=True, cause="nothing packed"),))

    draft = store_unfit_embeddings(draft, layout)
    demands = Demands(
        refusals=partial(_refusals, layout, tp),
        must_be_dense=partial(_must_be_dense, layout),
        rule=LAYOUT_UNSUPPORTED,
        preamble=f"The {layout.name} layout cannot take this layer",
        tp=tp,
        uniform=layout.uniform,
    )
    fitted = fit(draft, demands)
    if any(misfit.limit is Limit.ACT_ORDER for misfit in fitted.misfits):
        fitted = fit(fold(draft, foldable(draft)), demands)
    faults = layout.model_refusals(fitted.draft.model, tp) + [_as_fault(misfit) for misfit in fitted.misfits]
    return Plan(fitted.draft, layout, tuple(faults))


def _plan_dense(draft: Draft, layout: Layout, dtype: DType | None) -> Plan:
    """Dequantize everything, under the names and in the forms that the unquantized model has."""
    draft = restore_names(draft)
    draft = store_dense(draft, draft.model.linears, "every packed module", dtype or draft.model.dtype)
    return Plan(stack_experts(fuse_gate_up(draft)), layout)


def _refusals(layout: Layout, tp: int, module: str, spec: Spec) -> list[Reason]:
    """Why the layout cannot hold the module, or the ranks could not share it."""
    reasons = layout.module_refusals(module, spec)
    # A workspace is split as it is written, and states its own limits on that.
    inputs_are_split = tp > 1 and not layout.is_workspace and roles.split_of(module) == "row"
    step = max(spec.group_size, _FEWEST_ROWS_PER_RANK)
    if inputs_are_split and spec.inputs % (tp * step):
        text = f"{tp} ranks would cut its {spec.inputs} inputs inside a group of {step}"
        return [*reasons, Reason(Limit.CUT_BY_RANKS, text)]
    return reasons


def _must_be_dense(layout: Layout, module: str, spec: Spec) -> bool:
    return layout.dense_head and (roles.is_head(module) or roles.is_router(module))


def _as_fault(misfit: Misfit) -> Fault:
    if misfit.limit is Limit.ACT_ORDER:
        return replace(misfit.fault, fix=_FIX_FOR_ACT_ORDER)
    return misfit.fault
