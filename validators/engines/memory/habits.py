"""Where engines differ in what they hold in a GPU's memory."""

from typing import NamedTuple

from gptqkit.validators.engines.target import Target


class Habits(NamedTuple):
    """How one release of an engine keeps weights and cache."""

    caches_latents: bool  # latent attention is known to cache the latent, and not each head's keys and values
    frees_windows: bool = False  # a sliding layer is known to give back what has left its window
    embeds_on_cpu: bool = False
    spreads_whole_layers: bool = False  # over several cards, in place of tensor parallelism
    unpacks_compressed_tensors: bool = False  # on the first forward pass, and for good


def habits_of(target: Target) -> Habits:
    """The habits of the target's release. An engine that is not named here gets the cautious ones."""
    match target.engine:
        case "vllm" | "vllm+gptqkit":
            return Habits(caches_latents=target.since("0.7.1"), frees_windows=target.since("0.9.1"))
        case "sglang" | "lmdeploy":
            return Habits(caches_latents=True)
        case "transformers":
            return Habits(
                caches_latents=target.since("5.25"), spreads_whole_layers=True, unpacks_compressed_tensors=True
            )
        case "exllamav2":
            return Habits(caches_latents=False, embeds_on_cpu=True, spreads_whole_layers=True)
    return Habits(caches_latents=False)
