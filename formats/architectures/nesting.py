"""Makers and releases of transformers nest one decoder and its head under different names."""

import re

_NESTING = re.compile(r"^((model|language_model)\.)+")


def unnested(name: str) -> str:
    """What a module's or a tensor's name is in every nesting, such as `layers.0.mlp` or `lm_head`."""
    return _NESTING.sub("", name)
