"""A seeded part of the sweep. From tests/, `python -m engines.sweep FOLDER` runs it all."""

import random

import pytest
from engines.sweep import architectures
from engines.sweep.cases import cases_of
from engines.sweep.loader import Loader
from engines.sweep.results import describe, sweep

pytestmark = pytest.mark.engines
SEED = 0
KINDS = (
    architectures.DENSE,
    architectures.EXPERTS,
    architectures.HYBRID,
    architectures.LATENT_ATTENTION,
    architectures.MULTIMODAL,
)
FAMILIES = ("gptqmodel-deepseek_v3", "gptqmodel-qwen3_5-asym", "gptqmodel-qwen3_vl-actorder")
PUBLISHED = ("Qwen2-VL-2B-Instruct-AWQ", "Qwen2-72B-Instruct-GPTQ-Int4")


def test_verdicts_agree_with_the_loader_and_outputs_load_whole(lab, tmp_path):
    chance = random.Random(SEED)
    tiny_models = [chance.choice(sorted(kind)) for kind in KINDS]
    cases = []
    for model in (*tiny_models, *FAMILIES, *PUBLISHED):
        cases += cases_of(model, tmp_path / "checkpoints", SEED)

    results = sweep(cases, Loader(tmp_path / "records", lab), outputs=tmp_path)

    assert results.ok, describe(results)
    assert not results.dropped, describe(results)
    assert any(result.loads_whole for result in results.converted)
