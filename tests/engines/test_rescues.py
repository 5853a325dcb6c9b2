"""Rescued checkpoints on real engines. A clean load proves nothing, so log-probabilities are compared."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import LLAMA, copy_of, kinds, make_checkpoint, read_json, set_label

import gptqkit

pytestmark = pytest.mark.engines
TINY, SMOLLM2 = 0.01, 0.06
LOSSY = 0.02  # requantized weights are other numbers, by about 0.6%


@pytest.fixture
def score(lab, shared, tmp_path):
    def run(engine, paths, tp=1):
        cases = [(str(path), str(tmp_path / f"{number}.json"), str(tp)) for number, path in enumerate(paths)]
        (tmp_path / "cases.json").write_text(json.dumps(cases))
        arguments = (
            Path(__file__).with_name("score_many.py"),
            shared / "tools/score.py",
            engine,
            tmp_path / "cases.json",
        )
        lab("vllm" if engine == "vllm" else "gptqmodel", "python", *arguments, env={"VLLM_PLUGINS": "judge"})
        return [np.array(read_json(Path(out))) for _, out, _ in cases]

    return run


def rescued(source, tmp_path, **options):
    report = gptqkit.convert(source, tmp_path / f"{source.name}-out", **({"engine": "vllm@0.35.0"} | options))
    assert report.ok, report.findings
    return Path(report.destination)


def gaps(ours, theirs):
    found = [float(np.abs(a - b).max()) for a, b in zip(ours, theirs, strict=True)]
    print("largest gaps:", found)
    return found


def test_stock_vllm_serves_what_it_refused(shared, real, score, tmp_path):
    names = (
        "4bit-g128-asym-zero0",
        "4bit-g128-asym-zero0-v2",
        "2bit-g32-asym",
        "3bit-g128-asym-zero0",
        "4bit-g64-sym-actorder-staticgroups",
        "4bit-g32-sym-actorder",
        "4bit-g128-sym-packint8",
    )
    sources = [*(shared / "checkpoints" / f"gptqmodel-llama-{name}" for name in names), real / "smollm2-actorder"]
    outputs = [rescued(source, tmp_path, act_order="dense") for source in sources]
    outputs.insert(0, rescued(sources[0], tmp_path / "other", engine=None, to="compressed-tensors"))
    cleared = copy_of(sources[5], tmp_path / "cleared")
    set_label(cleared, desc_act=False)
    theirs = score("gptqmodel", sources)
    *tiny, smollm2, control = gaps(score("vllm", [*outputs, cleared]), [theirs[0], *theirs, theirs[5]])
    assert max(tiny) < TINY < control
    assert smollm2 < SMOLLM2


def test_stock_vllm_serves_a_cut_group_at_tp_2(shared, score, tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"intermediate_size": 384, "vocab_size": 512})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).write_bytes((shared / "checkpoints/gptqmodel-llama-4bit-g128-sym" / name).read_bytes())
    assert not gptqkit.validate(source, engine="vllm@0.35.0", tp=2).ok
    assert max(gaps(score("vllm", [rescued(source, tmp_path, tp=2)], tp=2), score("gptqmodel", [source]))) < TINY


def test_gptqmodel_agrees_on_8_bits_and_experts(shared, score, tmp_path):
    requests = {
        "gptqmodel-llama-8bit-g128-sym": {"tp": 4},
        "gptqmodel-llama-dynamic-mixedbits": {},
        "gptqmodel-llama-4bit-g32-sym-actorder": {"act_order": "requantize"},
        "gptqmodel-llama-4bit-g128-asym-zero0-v2": {"engine": None, "to": "gptq"},
        # GPTQModel knows Mixtral's experts only by its own names, which --for replaces.
        "gptqmodel-mixtral-4bit-g128-sym": {"engine": None, "to": "gptq", "tp": 8},
        "gptqmodel-qwen2_moe-4bit-g128-sym": {"tp": 4},
        "gptqmodel-qwen3_moe-4bit-g64-sym-actorder": {"act_order": "requantize"},
    }
    sources = [shared / "checkpoints" / name for name in requests]
    outputs = [rescued(source, tmp_path, **requests[source.name]) for source in sources]
    scores = score("gptqmodel", sources + outputs)
    for request, gap in zip(requests.values(), gaps(scores[: len(sources)], scores[len(sources) :]), strict=True):
        assert gap < (LOSSY if "act_order" in request else TINY), request


@pytest.mark.parametrize("layout", ["marlin", "exllama", "rocm"])
def test_real_act_order_model_there_and_back(real, tmp_path, layout):
    source = real / "smollm2-actorder"
    for start, end, to in ((source, tmp_path / "out", layout), (tmp_path / "out", tmp_path / "back", "gptq")):
        report = gptqkit.convert(start, end, to=to)
        assert (report.proof.verdict, report.proof.modules, kinds(report)) == ("equal", 210, set())
    assert gptqkit.verify(source, tmp_path / "back").ok


def test_gptqmodel_still_applies_a_rotation_that_was_carried_over(shared, score, tmp_path):
    source = shared / "families/gptqmodel-llama-hadamard"
    outputs = [rescued(source, tmp_path / layout, engine=None, to=layout) for layout in ("gptq", "gptq-v2")]
    dropped = copy_of(source, tmp_path / "dropped")
    set_label(dropped, rotation=None)
    theirs, *ours = score("gptqmodel", [source, *outputs, dropped])
    *carried, control = gaps(ours, [theirs] * len(ours))
    assert max(carried) == 0
    assert control > TINY
