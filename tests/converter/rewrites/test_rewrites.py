"""The rewrites that a conversion picks, and that transformers computes the same from their output."""

import numpy as np
import pytest
from rewrite_cases import CASES, convert_case
from support import LLAMA, kinds, make_checkpoint, read_json, rules

import gptqkit
from gptqkit.converter.sample import write_sample


def logits(folder):
    """What transformers computes from the checkpoint, once dequantized."""
    import torch
    from transformers import AutoModelForCausalLM

    dense = folder.with_name(f"{folder.name}-dense")
    assert gptqkit.convert(folder, dense, to="dense", dtype="float32", ignore=["module-list-mismatch"]).ok
    model, loading = AutoModelForCausalLM.from_pretrained(dense, output_loading_info=True)
    assert not any(loading.values())
    with torch.no_grad():
        return model(torch.arange(24)[None] * 5).logits.numpy()


@pytest.mark.parametrize("name", CASES)
def test_smallest_rewrite_keeps_the_function(tmp_path, name):
    case = CASES[name]
    source = tmp_path / "source"
    out = tmp_path / "out"
    report = convert_case(tmp_path, name)

    assert report.layout == case.layout
    assert kinds(report) == case.rewrites
    rounds = "store-dense" in case.rewrites
    assert report.proof.verdict == ("equal after one rounding" if rounds else "equal")
    assert gptqkit.verify(source, out).ok
    if "engine" in case.request:
        assert gptqkit.validate(out, engine=report.verdict.engine, tp=case.request.get("tp")).ok
        assert str(out) in report.command
        assert report.already_served == case.already_served
    np.testing.assert_allclose(logits(out), logits(source), atol=5e-3 if rounds else 2e-5)


def test_known_case_pads_29568_to_29696(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 29568, "num_hidden_layers": 1, "num_attention_heads": 8}
    write_sample(tmp_path / "source", LLAMA | sizes)
    report = gptqkit.convert(tmp_path / "source", tmp_path / "out", engine="vllm", tp=8)
    assert [rewrite.kind for rewrite in report.rewrites] == ["pad"]
    assert read_json(tmp_path / "out" / "config.json")["intermediate_size"] == 29696


def test_requantized_output_is_never_called_equal(tmp_path):
    source = make_checkpoint(tmp_path / "source", act_order=True)
    out = tmp_path / "out"
    report = gptqkit.convert(source, out, engine="vllm", act_order="requantize")

    assert report.proof.verdict == "lossy"
    assert rules(report) == {"lossy-conversion", "channels-moved"}
    assert len(report.proof.losses) == 12
    assert all(0 < loss.relative_error < 0.01 for loss in report.proof.losses)
    assert not gptqkit.verify(source, out).ok
    np.testing.assert_allclose(logits(out), logits(source), atol=0.15)


def test_dry_run_writes_nothing_and_gives_the_outputs_size(tmp_path):
    convert_case(tmp_path, "3 bits")
    planned = gptqkit.convert(tmp_path / "source", tmp_path / "planned", engine="vllm", dry_run=True)

    assert planned.ok
    assert not planned.written
    assert not (tmp_path / "planned").exists()
    written = [path for path in (tmp_path / "out").iterdir() if path.name != "gptqkit.json"]
    assert planned.output_bytes == sum(path.stat().st_size for path in written)
