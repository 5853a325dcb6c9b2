"""A verdict's memory figures, in a sentence or two."""

from gptqkit.validators.engines.records import Memory, Verdict
from gptqkit.validators.reports.words import size


def memory_summary(verdict: Verdict) -> str:
    """What one rank holds and, if its card is known, what fits there."""
    memory = verdict.memory
    if memory is None:
        return ""
    needs = f"{size(memory.weight_bytes)} of weights and {_cache(memory)}"
    if verdict.tp > 1:
        needs = f"At TP {verdict.tp}, {needs}"
    if memory.card_bytes is None:
        return f"{needs}."
    card = f"{memory.card} ({size(memory.card_bytes)}, less {size(memory.overhead_bytes or 0)} of overhead)"
    return f"{needs}. On {card}, {_what_fits(memory)}."


def _cache(memory: Memory) -> str:
    if memory.kv_bytes_per_token is None:
        return "a cache of unknown size"
    return f"{size(memory.kv_bytes_per_token)} of cache a token"


def _what_fits(memory: Memory) -> str:
    if not memory.fits:
        return "the weights do not fit" + (f"; they would at TP {memory.fits_at_tp}" if memory.fits_at_tp else "")
    if memory.max_context is None:
        return "the weights fit"
    if memory.max_context == memory.model_max_context:
        return f"the whole context of {memory.max_context:,} tokens fits"
    of_whole = f" of the model's {memory.model_max_context:,}" if memory.model_max_context else ""
    return f"about {memory.max_context:,}{of_whole} tokens fit"
