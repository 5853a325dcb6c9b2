"""Say that the weights do not fit, and what would help."""

from dataclasses import replace

from gptqkit.formats.faults import Fault
from gptqkit.validators.engines.memory.fit import smallest_fitting_tp
from gptqkit.validators.engines.memory.habits import habits_of
from gptqkit.validators.engines.memory.rules import WEIGHTS_DO_NOT_FIT
from gptqkit.validators.engines.records import Memory
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.reports.words import size


def weights_do_not_fit(summary: ModelSummary, target: Target, memory: Memory) -> Fault:
    """The fault of a rank's weights that are too large for the target's card."""
    card_bytes = memory.card_bytes or 0
    room = card_bytes - (memory.overhead_bytes or 0)
    message = (
        f"At TP {target.tp}, {target} puts {size(memory.weight_bytes)} of weights on each {memory.card}."
        f" The card has {size(card_bytes)}, of which {size(room)} is left after overhead."
    )
    if memory.fits_at_tp:
        message += f" The weights would fit at TP {memory.fits_at_tp}."
    data = {"target": target, "weight_bytes": memory.weight_bytes, "fits_at_tp": memory.fits_at_tp}
    cause = f"{target} on {memory.card} at TP {target.tp}"
    return Fault(WEIGHTS_DO_NOT_FIT, message, fix=_fix(summary, target, memory), cause=cause, data=data)


def _fix(summary: ModelSummary, target: Target, memory: Memory) -> str:
    if memory.fits_at_tp:
        return f"Serve the model on {memory.fits_at_tp} such cards (`--tp {memory.fits_at_tp}`), or on a larger card."
    if habits_of(target).spreads_whole_layers:
        return f"Use a larger card, or several: {target.engine} can put whole layers on each."

    def heads_divide(tp: int) -> bool:
        return not any(profile_of(target.engine)(summary, replace(target, tp=tp)).check_heads())

    fix = f"Use a larger card: the weights fit at no TP size at which {target} can split this checkpoint."
    tp = smallest_fitting_tp(summary, target, heads_divide)
    if tp is None:
        return fix
    command = f"gptqkit validate SRC {replace(target, tp=tp).flags}"
    return f"{fix} They would fit at TP {tp}, and `{command}` says whether a conversion makes that size work."
