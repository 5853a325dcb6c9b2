"""The streamed run gives what transformers gives with the whole model in memory."""

import threading
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
from probe_support import fresh_model, from_pretrained, loaded_whole, perplexity, quantized, rewritten, save_dense
from support import DAMAGED, dequantize, load, quantize, read_json, rules, shared_names

from gptqkit import convert, probe
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.validators.probe.lockstep import Lockstep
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


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_matches_transformers_and_its_own_base(kind, tokenizer, tmp_path):
    model = fresh_model(kind, initializer_range=0.06, **ARCHITECTURES[kind])
    dense = save_dense(model, tokenizer, tmp_path / "dense")
    packed = quantized(dense, tmp_path / "packed", act_order=True)
    report = probe(packed, prompt=TEXT, length=[8, 40], against=dense)
    whole = loaded_whole(packed, tmp_path / "whole")
    expected = [perplexity(whole, tokenizer.encode(TEXT)[:length]) for length in (8, 40)]
    assert [x.perplexity for x in report.prompts] == pytest.approx(expected, rel=1e-4)
    assert rules(report) == {"probe-untrained"}


def test_experts_that_the_model_holds_inputs_first(tokenizer, tmp_path):
    model = fresh_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64, initializer_range=0.06)
    dense = save_dense(model, tokenizer, tmp_path / "dense")
    stacked, split, config = load(dense), load(dense), read_json(dense / "config.json")
    for name in [name for name in stacked if ".experts." in name]:
        block, _, leaf = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        stacked[name] = split.pop(name).astype(np.float32)
        for number, expert in enumerate(stacked[name]):
            for part, weight in zip(parts, np.split(expert, len(parts), axis=1), strict=True):
                module = f"{block}.{number}.{part}"
                split |= {f"{module}.{key}": values for key, values in quantize(weight).items()}
                weight[:] = dequantize(split, module)
    label = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    packed = rewritten(dense, tmp_path / "packed", split, config | {"quantization_config": label})
    whole = from_pretrained(rewritten(dense, tmp_path / "whole", stacked, config))
    report = probe(packed, prompt=TEXT, length=40, against=dense)
    assert report.prompts[0].perplexity == pytest.approx(perplexity(whole, tokenizer.encode(TEXT)[:40]), rel=1e-4)
    assert "weight-error" not in rules(report)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_runs_as_its_source(layout, base, tmp_path):
    packed = quantized(base, tmp_path / "packed", group_size=128)
    assert convert(packed, tmp_path / "converted", to=layout).ok
    report = probe(tmp_path / "converted", length=40, against=packed)
    assert report.verdict == "the checkpoint is sound"
    assert report.kl_divergence < 1e-5
    assert len(report.modules) == 14
    assert max(x.error for x in report.modules) <= (1e-3 if layout == "dense" else 0)


@pytest.mark.parametrize("name", shared_names("checkpoints"))
def test_random_models_of_real_producers_raise_no_alarm(name, shared):
    report = probe(shared / "checkpoints" / name)
    if name in DAMAGED:
        assert (report.ok, report.prompts) == (False, ())
        assert "zero-wrap" in rules(report)
    else:
        assert (report.ok, rules(report)) == (True, {"probe-untrained"})
        assert report.verdict == "the checkpoint runs, but the run cannot vouch for it"
        assert all(300 < x.perplexity < 800 for x in report.prompts)


def test_each_layer_is_read_once_and_freed_before_the_next(sound, monkeypatch):
    read, seen = StreamedModel.read, {}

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


def test_a_failure_in_lockstep_is_raised_and_ends_every_thread():
    lockstep, log, threads = Lockstep(), [], threading.active_count()

    def job():
        for stage in "abc":
            lockstep.wait_for(stage)
            log.append(lockstep.current)
            if (stage, lockstep.current) == ("b", 1):
                raise KeyError

    @contextmanager
    def opened(stage):
        log.append(stage)
        yield

    with pytest.raises(KeyError):
        lockstep.run([job] * 3, opened)
    assert log == ["a", 0, 1, 2, "b", 0, 1]
    assert threading.active_count() == threads
