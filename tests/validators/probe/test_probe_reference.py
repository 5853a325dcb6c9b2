"""The streamed run gives what transformers gives with the whole model in memory."""

import weakref

import numpy as np
import pytest
from probe_support import (
    fresh_model,
    from_pretrained,
    loaded_whole,
    perplexity,
    probed,
    quantized,
    rewritten,
    save_dense,
)
from support import DAMAGED, dequantize, load, quantize, read_json, rules, shared_names

from gptqkit import convert, probe
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.validators.probe.streamed_model import StreamedModel

TEXT = "The baker lets the dough rise twice, and then puts it in a very hot oven. 月亮本身并不发光。"
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 8},
    "gemma2": {"head_dim": 64, "attn_logit_softcapping": 1.0},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "deepseek_v3": EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "nemotron_h": EXPERTS | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 64},
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_matches_transformers_and_its_own_base(model_type, tokenizer, tmp_path):
    model = fresh_model(model_type, initializer_range=0.06, **ARCHITECTURES[model_type])
    dense = save_dense(model, tokenizer, tmp_path / "dense")
    packed = quantized(dense, tmp_path / "packed", act_order=True)
    report = probe(packed, prompt=TEXT, length=[8, 40], against=dense)
    whole = loaded_whole(packed, tmp_path / "whole")
    expected = [perplexity(whole, tokenizer.encode(TEXT)[:length]) for length in (8, 40)]
    assert [result.perplexity for result in report.prompts] == pytest.approx(expected, rel=1e-4)
    assert rules(report) == {"probe-untrained"}


def test_experts_that_the_model_holds_inputs_first(tokenizer, tmp_path):
    model = fresh_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64, initializer_range=0.06)
    dense = save_dense(model, tokenizer, tmp_path / "dense")
    stacked = load(dense)
    split = load(dense)
    config = read_json(dense / "config.json")
    for name in [name for name in stacked if ".experts." in name]:
        block, _, leaf = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        stacked[name] = split.pop(name).astype(np.float32)
        for number, expert in enumerate(stacked[name]):
            for part, weight in zip(parts, np.split(expert, len(parts), axis=1), strict=True):
                module = f"{block}.{number}.{part}"
                split |= {f"{module}.{key}": values for key, values in quantize(weight).items()}
                weight[:] = dequantize(split, module)
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    packed = rewritten(dense, tmp_path / "packed", split, config | {"quantization_config": quantization})
    whole = from_pretrained(rewritten(dense, tmp_path / "whole", stacked, config))
    report = probe(packed, prompt=TEXT, length=40, against=dense)
    assert report.prompts[0].perplexity == pytest.approx(perplexity(whole, tokenizer.encode(TEXT)[:40]), rel=1e-4)
    assert "weight-error" not in rules(report)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_runs_as_its_source(layout, base, tmp_path):
    packed = quantized(base, tmp_path / "packed", group_size=128)
    assert convert(packed, tmp_path / "converted", to=layout).ok
    run = probed(tmp_path / "converted", length=40, against=packed)
    report = run.report
    assert run.is_sound
    assert report.kl_divergence < 1e-5
    assert len(report.modules) == 14
    assert max(result.error for result in report.modules) <= (1e-3 if layout == "dense" else 0)


@pytest.mark.parametrize("name", shared_names("checkpoints"))
def test_random_models_of_real_producers_raise_no_alarm(name, shared):
    if name in DAMAGED:
        report = probe(shared / "checkpoints" / name)
        assert not report.ok
        assert report.prompts == ()
        assert "zero-wrap" in rules(report)
    else:
        run = probed(shared / "checkpoints" / name)
        assert run.report.ok
        assert rules(run.report) == {"probe-untrained"}
        assert not run.is_sound
        assert all(300 < result.perplexity < 800 for result in run.report.prompts)


def test_each_layer_is_read_once_and_freed_before_the_next(sound, monkeypatch):
    read = StreamedModel.read
    seen = {}

    def watched(self, region):
        values = read(self, region)
        if ".layers." in region.parameter:
            assert region.parameter not in seen
            alive = {name.split(".")[2] for name, storage in seen.items() if storage() is not None}
            assert alive <= {region.parameter.split(".")[2]}
            seen[region.parameter] = weakref.ref(values.untyped_storage())
            assert seen[region.parameter]() is not None
        return values

    monkeypatch.setattr(StreamedModel, "read", watched)
    assert len(probe(sound, length=[8, 40]).prompts) == 4
    assert len(seen) == 2 * 9
