"""The probe on the text path of every family, against the whole model in transformers."""

import re

import numpy as np
import pytest
import torch
from family_cases.tiny import every_case
from probe_support import module_result, perplexity
from support import copy_of, dequantize, edit_tensors, quantize, rules, set_config, set_label, shared_names
from tiny_models import dense_folder, loaded_model, quantized_folder

from gptqkit import probe
from gptqkit.validators.probe import run
from gptqkit.validators.probe.forward import _hidden_channels
from gptqkit.validators.probe.parameters import Region

CASES = {case.id: case for case in every_case()}
# One case of each family, and the variants that run in a way of their own.
FIRST_OF_EACH = {case.config["model_type"]: case.id for case in reversed(CASES.values())}
VARIANTS = ["gemma4_text per-layer inputs, shared kv", "gemma4_text experts, k is v", "qwen2_vl flat, tied"]
LENGTH = 12


@pytest.fixture
def probed(monkeypatch):
    """Probes a folder, and gives the report with the ids of its first prompt."""
    made = []
    make_prompts = run.make_prompts

    def recording(*arguments):
        made[:] = make_prompts(*arguments)
        return made

    def probed(folder, **arguments):
        return probe(folder, length=[LENGTH], **arguments), list(made[0].ids)

    monkeypatch.setattr(run, "make_prompts", recording)
    return probed


def assert_runs_as(folder, reference, probed, **arguments):
    report, ids = probed(folder, **arguments)
    assert report.prompts[0].perplexity == pytest.approx(perplexity(loaded_model(reference), ids), rel=1e-4)
    return report


def add_absent_g_idx(tensors, group_size=128):
    """AutoRound's own format has none."""
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        groups = np.arange(len(tensors[f"{module}.scales"]), dtype=np.int32)
        tensors.setdefault(f"{module}.g_idx", groups.repeat(group_size))


def sort_halves_into_gate_and_up(tensors):
    """GPTQModel's gate_proj and up_proj are the two halves of a stack in which gate and up outputs alternate."""
    for expert in [name.removesuffix(".gate_proj.qweight") for name in tensors if name.endswith(".gate_proj.qweight")]:
        modules = [f"{expert}.gate_proj", f"{expert}.up_proj"]
        weight = np.hstack([dequantize(tensors, module) for module in modules])
        bias = np.hstack([tensors[f"{module}.bias"] for module in modules])
        for first, module in enumerate(modules):
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                del tensors[f"{module}.{part}"]
            tensors[f"{module}.weight"] = weight[:, first::2].T.copy()
            tensors[f"{module}.bias"] = bias[first::2].copy()


def renamed(folder, path, pattern, replacement):
    folder = copy_of(folder, path)
    with edit_tensors(folder) as tensors:
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
    return folder


@pytest.mark.parametrize("name", [*sorted(FIRST_OF_EACH.values()), *VARIANTS])
def test_perplexity_is_that_of_transformers(name, probed):
    folder = quantized_folder(CASES[name])
    report = assert_runs_as(folder, folder, probed)
    assert not rules(report, "error")


@pytest.mark.parametrize("name", ["gpt_oss", "llama4", "qwen3_vl_moe", "gemma4_text experts, k is v"])
def test_experts_apart_are_near_those_of_a_stacked_base(name, probed):
    report, _ = probed(quantized_folder(CASES[name]), against=dense_folder(CASES[name]))
    assert "weight-error" not in rules(report)
    assert any(".experts." in result.module and result.expected_error for result in report.modules)


@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl", "qwen3_5"])
@pytest.mark.parametrize("body", ["model.language_model.", "language_model.model."])
def test_a_wrapper_runs_under_other_names_and_without_its_tower(name, body, probed, tmp_path):
    whole = quantized_folder(CASES[name])
    decoder = r"^((model|language_model)\.)+(?=layers|embed_tokens|norm)"
    folder = renamed(whole, tmp_path / "renamed", decoder, body)
    with edit_tensors(folder) as tensors:
        for tower in [name for name in tensors if re.search("visual|vision|projector", name)]:
            del tensors[tower]
    assert_runs_as(folder, whole, probed)


def test_a_wrappers_config_may_name_its_decoders_class(probed, tmp_path):
    whole = quantized_folder(CASES["qwen3_5"])
    folder = copy_of(whole, tmp_path / "text")
    set_config(folder, architectures=["Qwen3_5ForCausalLM"])
    assert_runs_as(folder, whole, probed)


def test_stacked_experts_may_be_stored_inputs_first(probed, tmp_path):
    whole = dense_folder(CASES["qwen3_vl_moe"])
    folder = copy_of(whole, tmp_path / "swapped")
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = tensors[name].swapaxes(1, 2).copy()
    assert_runs_as(folder, whole, probed)


@pytest.mark.parametrize("name", shared_names("families"))
def test_each_producers_own_checkpoint_runs(name, shared, probed, tmp_path):
    folder = shared / "families" / name
    reference = copy_of(folder, tmp_path / "reference")
    with edit_tensors(reference) as tensors:
        add_absent_g_idx(tensors)
        if name == "gptqmodel-gpt_oss":
            sort_halves_into_gate_and_up(tensors)
        if "model.embed_tokens.qweight" in tensors:  # its inputs are the tokens
            tensors["model.embed_tokens.weight"] = dequantize(tensors, "model.embed_tokens")
            del tensors["model.embed_tokens.qweight"]
    report = assert_runs_as(folder, reference, probed)
    assert not rules(report, "error")


def test_a_packed_embedding_is_near_that_of_its_base(probed, tmp_path):
    folder = copy_of(quantized_folder(CASES["llama"]), tmp_path / "packed")
    with edit_tensors(folder) as tensors:
        packed = quantize(tensors.pop("model.embed_tokens.weight").astype(np.float32), group_size=32)
        tensors.update({f"model.embed_tokens.{part}": values for part, values in packed.items()})
    report, _ = probed(folder, against=dense_folder(CASES["llama"]))
    assert module_result(report, "model.embed_tokens").error < 0.2


def test_a_watcher_sees_what_interleaved_experts_feed_to_their_down_projections():
    experts = loaded_model(dense_folder(CASES["gpt_oss"])).model.layers[0].mlp.experts
    inputs = torch.randn(3, experts.hidden_size)
    with torch.no_grad():
        hidden = _hidden_channels(experts, Region("down_proj", expert=1, transposed=True, interleaved=True), inputs)
        expected = experts(inputs, torch.ones(3, 1, dtype=torch.long), torch.ones(3, 1))
        assert torch.allclose(hidden @ experts.down_proj[1] + experts.down_proj_bias[1], expected, atol=1e-5)


def test_a_run_without_an_unknown_key_is_no_evidence(probed, tmp_path):
    folder = copy_of(quantized_folder(CASES["llama"]), tmp_path / "rotated")
    set_label(folder, rotation="hadamard")
    other = dense_folder(CASES["llama"])
    with edit_tensors(folder) as tensors:
        tensors["model.norm.weight"] *= -1
    report, _ = probed(folder, against=other)
    assert report.ok
    assert "quantization-key-unknown" in rules(report)
    assert "`rotation`" in report.verdict
    judged, _ = probed(folder, against=other, ignore=["quantization-key-unknown"])
    assert "weight-error" in rules(judged)
