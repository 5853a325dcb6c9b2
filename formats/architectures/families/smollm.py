"""SmolLM3, which has Llama's tensors. The earlier SmolLMs are published as Llama."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.families.llama import llama_layer
from gptqkit.formats.architectures.family import Family

FAMILIES = (Family("smollm3", "SmolLM3", parts.decoder(llama_layer)),)
