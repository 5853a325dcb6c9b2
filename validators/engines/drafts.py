"""Tell the layers for multi-token prediction, which an engine passes over unless it is asked to speculate."""

import re

from gptqkit.formats.model import Model

_DECODER_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def is_draft(model: Model, module: str) -> bool:
    """Whether the module is under `mtp`, or in a layer that is numbered on from the decoder's last."""
    layer = _DECODER_LAYER.match(module)
    if layer and model.config.layers:
        return int(layer[1]) >= model.config.layers
    return module.startswith(("mtp.", "model.mtp"))
