"""GPT-OSS."""

from gptqkit.formats.architectures.family import Family, Naming

FAMILIES = (Family("gpt_oss", "GptOss", build=None, naming=Naming(stacks_experts=True)),)
