"""AWQ's activation scales in each listed family that has them."""

import damage as d
import numpy as np
import pytest
from family_cases.classic import FALCON, GPT_NEOX, STARCODER
from family_cases.tiny import DECODER
from remote_cases import TINY, checkpoint
from support import load

import gptqkit
from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig

CONFIGS = [
    FALCON,
    TINY["RefinedWeb"],
    TINY["RefinedWebModel"],
    STARCODER,
    DECODER | {"model_type": "starcoder2"},
    GPT_NEOX,
]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["model_type"])
def test_the_scales_are_part_of_the_model(tmp_path, config):
    plain = checkpoint(tmp_path / "plain", config, group_size=32)
    scaled = tmp_path / "scaled"
    assert gptqkit.convert(plain, scaled, to="awq").ok
    (scaled / "gptqkit.json").unlink()
    mlp = build_blueprint(ModelConfig(config)).mlps[0]
    scales = f"{mlp.down.rpartition('.')[0]}.act.scales"
    d.add(scales, np.linspace(0.5, 3, mlp.width).astype(np.float16))(scaled)

    assert gptqkit.validate(scaled).ok
    assert not gptqkit.verify(scaled, plain).ok
    assert not gptqkit.verify(plain, scaled).ok
    report = gptqkit.convert(scaled, tmp_path / "dense", to="dense")
    assert "absorb" in report.proof.rewrites
    assert scales not in load(tmp_path / "dense")
