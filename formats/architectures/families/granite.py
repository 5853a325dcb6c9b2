"""Granite, which has Llama's tensors. Its multipliers are settings."""

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.families.llama import llama_layer
from gptqkit.formats.architectures.family import Family

FAMILIES = (Family("granite", "Granite", parts.decoder(llama_layer)),)
