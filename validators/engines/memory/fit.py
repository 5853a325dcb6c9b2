"""Hold a rank's weights and cache against the card."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gptqkit.formats.dtypes import name_of
from gptqkit.formats.kernels.gpu import Gpu
from gptqkit.validators.engines.memory.attention_span import model_context
from gptqkit.validators.engines.memory.cache import Cache, UnknownCacheError, cache_of, decoder_config
from gptqkit.validators.engines.memory.habits import habits_of
from gptqkit.validators.engines.memory.weights import is_unpacked_in_memory, weight_bytes
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.records import Memory
from gptqkit.validators.engines.registry import profile_of
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.misreads import runs_on_transformers
from gptqkit.validators.reports.words import size

_GIB = 2**30
_OVERHEAD_SHARE = 0.1
_LEAST_OVERHEAD = 3 * _GIB // 2
_LARGER_TP_SIZES = (2, 3, 4, 6, 8, 16, 32, 64)


def memory_of(summary: ModelSummary, target: Target, can_split: Callable[[int], bool]) -> Memory | None:
    """What one rank needs, and what its card has room for. None if some of the weights could not be read.

    `can_split` says whether the model can be served at a TP size.
    """
    model = summary.model
    if not model.complete or model.unreadable:
        return None
    profile = profile_of(target.engine)(summary, target)
    weights = weight_bytes(profile)
    memory = Memory(weights, model_max_context=model_context(decoder_config(model.config)))
    assumptions = list(_about_weights(profile))
    cache = None
    try:
        cache = cache_of(profile)
    except UnknownCacheError as error:
        assumptions.append(f"The size of the cache is not known: {error}.")
    else:
        memory = _with_cache(memory, cache)
        assumptions += _about_cache(profile, cache)

    room = _room_on(target.gpu)
    if room is not None:
        fits = weights <= room
        memory = replace(
            memory,
            card=target.gpu.card,
            card_bytes=target.gpu.memory,
            overhead_bytes=_overhead(target.gpu),
            fits=fits,
            max_context=_max_context(target, memory, cache, room - weights) if fits else 0,
            fits_at_tp=target.tp if fits else smallest_fitting_tp(summary, target, can_split),
        )
    return replace(memory, assumptions=(*assumptions, *_about_card(target.gpu)))


def _room_on(gpu: Gpu) -> int | None:
    """The bytes of the card that are left for weights and cache, if the card is known."""
    return None if gpu.memory is None else gpu.memory - _overhead(gpu)


def smallest_fitting_tp(summary: ModelSummary, target: Target, can_split: Callable[[int], bool]) -> int | None:
    """The first larger TP size that `can_split` allows and at which a rank's weights fit the card."""
    room = _room_on(target.gpu) or 0
    for tp in _LARGER_TP_SIZES:
        profile = profile_of(target.engine)(summary, replace(target, tp=tp))
        if tp > target.tp and weight_bytes(profile) <= room and can_split(tp):
            return tp
    return None


def _overhead(gpu: Gpu) -> int:
    card_bytes = gpu.memory or 0
    return min(max(int(card_bytes * _OVERHEAD_SHARE), _LEAST_OVERHEAD), card_bytes)


def _with_cache(memory: Memory, cache: Cache) -> Memory:
    return replace(
        memory,
        kv_bytes_per_token=cache.per_token,
        windowed_bytes_per_token=cache.windowed_per_token,
        sliding_window=cache.window,
        state_bytes=cache.state,
    )


def _max_context(target: Target, memory: Memory, cache: Cache | None, room: int) -> int | None:
    """The longest sequence that the room and the model allow. None if the cache is unknown, or nothing limits it."""
    if cache is None:
        return None
    kept = None
    if cache.window and habits_of(target).frees_windows:
        kept = cache.window + _tokens_in_flight(target.gpu)
    longest = cache.longest_context(room, kept)
    if memory.model_max_context:
        return int(min(longest, memory.model_max_context))
    return longest if isinstance(longest, int) else None


def _tokens_in_flight(gpu: Gpu) -> int:
    """What a sliding layer holds beyond its window: two of the batches that `vllm serve` takes on such a card."""
    card_bytes = gpu.memory or 0
    if card_bytes >= 160 * _GIB:
        return 2 * 16384
    if card_bytes >= 70 * _GIB and not str(gpu.card).startswith(("a100", "gb10")):
        return 2 * 8192
    return 2 * 2048


# What is assumed


def _about_weights(profile: Profile) -> Iterator[str]:
    yield f"The model runs in {name_of(profile.float_type)}, without adapters, draft layers or offloading."
    if is_unpacked_in_memory(profile):
        yield f"{profile.target} unpacks compressed-tensors modules to dense weights on the first forward pass."
    if profile.package == "vllm" and profile.target.tp > 1 and runs_on_transformers(profile):
        yield "The ranks share the weights as usual, though vLLM's Transformers backend may keep some modules whole."


def _about_cache(profile: Profile, cache: Cache) -> Iterator[str]:
    yield "The cache is not quantized, and holds one sequence."
    if not cache.window:
        return
    if habits_of(profile.target).frees_windows:
        yield f"Sliding layers keep their window of {cache.window:,} tokens, and two batches more."
    else:
        yield f"Sliding layers are counted as keeping the whole context, though {profile.target} may keep less."


def _about_card(gpu: Gpu) -> Iterator[str]:
    if gpu.memory is None:
        yield f"No overhead is counted, and no context is worked out, since {gpu.name} does not name a card."
        return
    if gpu.size_assumed:
        yield f"The {gpu.card} is sold in several sizes, and the largest is assumed: {size(gpu.memory)}."
    overhead = size(_overhead(gpu))
    yield f"The runtime, activations and graphs take {overhead}: a tenth of the card, and at least 1.5 GiB."
