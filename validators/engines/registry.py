"""Every engine, by the name that --for takes."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gptqkit.validators.engines.profile import Profile

# Where each one's profile is. It is imported when first needed, since most commands name one engine or none.
ENGINES = {
    "vllm": "vllm.profile:Vllm",
    "vllm+gptqkit": "vllm.plugin:VllmWithPlugin",
    "lmdeploy": "lmdeploy.profile:Lmdeploy",
    "exllamav2": "exllamav2.profile:Exllamav2",
    "transformers": "transformers.profile:Transformers",
    "sglang": "sglang.profile:Sglang",
}


def profile_of(engine: str) -> "type[Profile]":
    """The class that judges checkpoints for this engine."""
    profile: type[Profile] = resolve_name(f"gptqkit.validators.engines.{ENGINES[engine]}")
    return profile
