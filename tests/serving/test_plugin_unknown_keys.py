"""The plugin serves no checkpoint whose quantization keys it does not apply."""

import pytest

from gptqkit.serving.checkpoint import Checkpoint
from gptqkit.serving.compatibility import LoadError

ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "damp_percent": 0.1}


def test_a_key_in_config_json_stops_the_load():
    with pytest.raises(LoadError, match="rotation"):
        Checkpoint(ACT_ORDER | {"rotation": "hadamard"})


def test_a_key_in_the_second_copy_stops_the_load():
    checkpoint = Checkpoint(ACT_ORDER)
    with pytest.raises(LoadError, match="adapter"):
        checkpoint.locate("model", "llama", [], ACT_ORDER | {"adapter": {"rank": 8}})
