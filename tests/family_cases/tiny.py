"""Tiny configs of the families that transformers has. Each other module here lists its own in CASES."""

from importlib import import_module
from pathlib import Path
from typing import NamedTuple

# The sizes of a tiny decoder. Every module's inputs are whole groups of 32.
DECODER = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


class Tiny(NamedTuple):
    """A config that transformers can build and run. `variant` says which options it turns on, if any."""

    config: dict
    variant: str = ""

    @property
    def id(self):
        return f"{self.config['model_type']} {self.variant}".strip()


def every_case():
    """The cases of every module in this folder."""
    modules = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if path.stem != "tiny")
    return [case for name in modules for case in import_module(f"family_cases.{name}").CASES]
