"""Real vLLM answers alike with an adapter on the source and with the carried adapter on the output."""

import json
from pathlib import Path

import damage
import numpy as np
import pytest
from lora import adapter_for
from support import DOWN, LLAMA, kinds, make_checkpoint, read_json

import gptqkit

pytestmark = pytest.mark.engines

# Sums run in another order, in float16.
TOLERANCE = 0.02
LARGE = 0.5


def shuffle_downs(tensors):
    for name in [name for name in tensors if name.endswith("down_proj.g_idx")]:
        tensors[name] = np.random.default_rng(0).permutation(tensors[name])


def test_a_carried_adapter_gives_the_source_s_log_probabilities(lab, tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"intermediate_size": 384})
    damage.tensors(shuffle_downs)(source)
    damage.label(desc_act=True)(source)
    adapter = adapter_for(source, tmp_path / "lora", rank=8, lora_alpha=8)
    probe_report = tmp_path / "probe.json"
    probe_report.write_text(json.dumps({"rescale": [{"module": DOWN, "group": 0, "exponent": 2}]}))

    # vLLM refuses act-order, so the source is run as floats, with every channel where it was.
    reference, out = tmp_path / "reference", tmp_path / "out"
    assert kinds(gptqkit.convert(source, reference, to="dense", keep_channels=True)) == {"store-dense"}
    report = gptqkit.convert(source, out, engine="vllm@0.35", adapter=adapter, rescale_from=probe_report)
    assert kinds(report) >= {"fold", "rescale"}
    ragged = make_checkpoint(tmp_path / "ragged", LLAMA | {"intermediate_size": 488})
    ragged_adapter = adapter_for(ragged, tmp_path / "ragged-lora", rank=8, lora_alpha=8)
    ragged_reference, padded = tmp_path / "ragged-reference", tmp_path / "padded"
    assert gptqkit.convert(ragged, ragged_reference, to="dense", keep_channels=True).ok
    assert "pad" in kinds(gptqkit.convert(ragged, padded, engine="vllm@0.35", adapter=ragged_adapter))

    models = {
        reference: ["", adapter],
        out: [out / "adapter", adapter],
        ragged_reference: [ragged_adapter],
        padded: [padded / "adapter"],
    }
    tokens = np.random.default_rng(0).integers(LLAMA["vocab_size"], size=48).tolist()
    cases = {"tokens": tokens, "models": {str(model): adapters for model, adapters in models.items()}}
    (tmp_path / "cases.json").write_text(json.dumps(cases, default=str))
    script = Path(__file__).with_name("score_adapters_in_vllm.py")
    lab("vllm", "python", script, tmp_path / "cases.json", tmp_path / "scores.json", env={"VLLM_PLUGINS": "judge"})
    scores = read_json(tmp_path / "scores.json")

    def gap(first, second):
        left, right = (np.array(scores[str(model)][str(adapter)]) for model, adapter in (first, second))
        return float(np.abs(left - right).max())

    gaps = {
        "the adapter's effect": gap((reference, adapter), (reference, "")),
        "not carried": gap((reference, adapter), (out, adapter)),
        "folded and rescaled": gap((reference, adapter), (out, out / "adapter")),
        "padded": gap((ragged_reference, ragged_adapter), (padded, padded / "adapter")),
    }
    print(gaps)
    assert min(gaps["the adapter's effect"], gaps["not carried"]) > LARGE, gaps
    assert max(gaps["folded and rescaled"], gaps["padded"]) < TOLERANCE, gaps
