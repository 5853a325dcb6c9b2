"""Dense output in transformers against its source in real GPTQModel, where the two store a weight differently."""

import numpy as np
import pytest
from support import read_json

import gptqkit

pytestmark = pytest.mark.engines
LARGEST_GAP = 0.01  # between log-probabilities; GPTQModel computes in float16


@pytest.mark.parametrize("name", ["gptqmodel-gpt_oss", "gptqmodel-llama4", "gptqmodel-llama-packed-embedding"])
def test_dense_output_scores_as_gptqmodel_does(name, lab, shared, tmp_path):
    source = shared / "families" / name
    assert gptqkit.convert(source, tmp_path / "dense", to="dense", dtype="float32").ok

    def score(engine, folder):
        lab("gptqmodel", "python", shared / "tools/score.py", engine, folder, tmp_path / "scores.json")
        return np.array(read_json(tmp_path / "scores.json"))

    gap = np.abs(score("transformers", tmp_path / "dense") - score("gptqmodel", source)).max()
    print("largest gap:", gap)
    assert gap < LARGEST_GAP
