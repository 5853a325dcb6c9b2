"""GPT-OSS."""

import re

from gptqkit.formats import limits
from gptqkit.formats.architectures import parts, stacked_experts
from gptqkit.formats.architectures.builder import Builder
from gptqkit.formats.architectures.family import USUAL_EXPERT_NAMES, ExpertNames, Family, Naming, Stacking

_STACKING = Stacking(
    inputs_first=True,
    interleaved=True,
    biases=True,
    names_apart=(
        USUAL_EXPERT_NAMES,  # AutoRound and GPTQModel, with two meanings: see formats/expert_halves.py
        ExpertNames(("experts.{}.gate_proj", "experts.{}.up_proj"), "experts.{}.down_proj"),  # llm-compressor
        ExpertNames(("gate_up.{}",), "down.{}"),  # early GPTQModel
        ExpertNames(("gate_up_projs.{}",), "down_projs.{}"),  # Unsloth
    ),
)
_UNSLOTH_ROUTER = re.compile(r"\.mlp\.router\.linear(?=\.|$)")


def _standard_name(name: str) -> str:
    """Undo Unsloth's renaming of the router."""
    return _UNSLOTH_ROUTER.sub(".mlp.router", name)


def _layer(model: Builder, layer: str, number: int) -> None:
    parts.two_norms(model, layer)
    parts.attention_with_optional_bias(model, f"{layer}.self_attn")
    model.tensor(f"{layer}.self_attn.sinks", parts.heads_of(model).query)

    count = model.size("num_local_experts", limit=limits.EXPERTS)
    router = f"{layer}.mlp.router"
    if f"{router}.linear" in model.stored:
        router = f"{router}.linear"
    model.projection(router, model.hidden, count, bias=True)
    width = stacked_experts.expert_width(model, "intermediate_size")
    # The up projection's outputs are clamped, and then shifted by one.
    stacked_experts.experts(model, f"{layer}.mlp.experts", _STACKING, count.value, width, up_is_linear=False)


_NAMING = Naming(standard_name=_standard_name, stacking=_STACKING, stacks_experts=True)
FAMILIES = (Family("gpt_oss", "GptOss", parts.decoder(_layer), naming=_NAMING),)
