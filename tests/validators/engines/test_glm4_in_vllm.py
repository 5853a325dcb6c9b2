"""GLM-4's gate_up_proj, which vLLM looks up by the names of its parts."""

import numpy as np
import pytest
from support import LLAMA, edit_tensors, make_checkpoint, rules

import gptqkit

GLM4 = LLAMA | {"model_type": "glm4", "architectures": ["Glm4ForCausalLM"], "head_dim": 64, "pad_token_id": 0}
ENGINE = "vllm@0.35.0"


def take_apart(folder):
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if "gate_up" in name]:
            fused = tensors.pop(name)
            halves = [fused, fused] if name.endswith("g_idx") else np.split(fused, 2, axis=1)
            for part, half in zip(("gate", "up"), halves, strict=True):
                tensors[name.replace("gate_up", part)] = np.ascontiguousarray(half)


@pytest.mark.parametrize(("apart", "status"), [(False, "refused"), (True, "served")])
def test_either_form_is_served_once_converted(tmp_path, apart, status):
    source = make_checkpoint(tmp_path / "model", GLM4)
    if apart:
        take_apart(source)
    assert gptqkit.validate(source, engine=ENGINE).checkpoints[0].verdicts[0].status == status
    assert gptqkit.convert(source, tmp_path / "out", engine=ENGINE).ok
    report = gptqkit.validate(tmp_path / "out", engine=ENGINE)
    assert report.checkpoints[0].verdicts[0].status == "served"
    # A source that is served keeps its names, about which other engines may differ.
    assert rules(report) == ({"module-renamed"} if apart else set())
