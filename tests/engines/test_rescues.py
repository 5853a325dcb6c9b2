"""Rescued checkpoints on real engines. A clean load proves nothing, so log-probabilities are compared."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from family_cases.tiny import every_case
from support import LLAMA, copy_of, kinds, make_checkpoint, read_json, set_label
from tiny_models import loaded_model, quantized_folder

import gptqkit

pytestmark = pytest.mark.engines
# The largest gaps between log-probabilities that are allowed.
TINY = 0.01
SMOLLM2 = 0.06  # two engines differ by 0.03 on the very same files
LOSSY = 0.02  # requantized weights are other numbers, by about 0.6%
# The newer families that vLLM can run on a CPU: it has no kernel there for packed experts, 8 bits or linear attention.
REAL_FAMILIES = ("gptqmodel-gemma3", "gptqmodel-mistral3", "gptqmodel-qwen3_vl", "gptqmodel-qwen3_vl-actorder")
TINY_FAMILIES = ("gemma3_text", "glm4", "granite", "olmo3", "qwen2_5_vl", "smollm3")
TOKENS = list(range(10, 22))


@pytest.fixture
def score(lab, shared, tmp_path):
    """Log-probabilities of a fixed text from each of some checkpoints, on "vllm" or "gptqmodel"."""

    def run(engine, paths, tp=1):
        outputs = [tmp_path / f"{number}.json" for number in range(len(paths))]
        cases = [(path, output, tp) for path, output in zip(paths, outputs, strict=True)]
        cases_file = tmp_path / "cases.json"
        cases_file.write_text(json.dumps(cases, default=str))
        script = Path(__file__).with_name("score_many.py")
        lab(engine, "python", script, shared / "tools/score.py", engine, cases_file, env={"VLLM_PLUGINS": "judge"})
        return [np.array(read_json(output)) for output in outputs]

    return run


def rescued(source, tmp_path, **options):
    """The source converted, for vLLM unless the options say otherwise."""
    report = gptqkit.convert(source, tmp_path / f"{source.name}-out", **({"engine": "vllm@0.35.0"} | options))
    assert report.ok, report.findings
    return Path(report.destination)


def gap(ours, theirs):
    return float(np.abs(ours - theirs).max())


def score_in_transformers(folder):
    """The log-probability of each of TOKENS after the first, from weights that the tests' own code dequantizes."""
    tokens = torch.tensor(TOKENS)
    with torch.no_grad():
        logits = loaded_model(folder)(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy()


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
    sources = {name: shared / "checkpoints" / f"gptqmodel-llama-{name}" for name in names}
    sources["smollm2"] = real / "smollm2-actorder"
    expected = dict(zip(sources, score("gptqmodel", list(sources.values())), strict=True))
    outputs = {name: rescued(source, tmp_path, act_order="dense") for name, source in sources.items()}
    asymmetric = "4bit-g128-asym-zero0"
    outputs["relabelled"] = rescued(sources[asymmetric], tmp_path / "other", engine=None, to="compressed-tensors")
    expected["relabelled"] = expected[asymmetric]
    # The control: act-order with its flag cleared by hand loads, and must be seen to be wrong.
    act_order = "4bit-g32-sym-actorder"
    outputs["control"] = copy_of(sources[act_order], tmp_path / "cleared")
    set_label(outputs["control"], desc_act=False)
    expected["control"] = expected[act_order]

    scores = score("vllm", list(outputs.values()))

    gaps = {name: gap(found, expected[name]) for name, found in zip(outputs, scores, strict=True)}
    assert gaps.pop("control") > TINY
    assert gaps.pop("smollm2") < SMOLLM2
    assert max(gaps.values()) < TINY, gaps


def test_stock_vllm_serves_a_cut_group_at_tp_2(shared, score, tmp_path):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"intermediate_size": 384, "vocab_size": 512})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).write_bytes((shared / "checkpoints/gptqmodel-llama-4bit-g128-sym" / name).read_bytes())
    assert not gptqkit.validate(source, engine="vllm@0.35.0", tp=2).ok
    (ours,) = score("vllm", [rescued(source, tmp_path, tp=2)], tp=2)
    (theirs,) = score("gptqmodel", [source])
    assert gap(ours, theirs) < TINY


def test_stock_vllm_serves_newer_families(lab, shared, tmp_path):
    sources = {name: shared / "families" / name for name in REAL_FAMILIES}
    tiny_cases = {case.id: case for case in every_case()}
    for name in TINY_FAMILIES:
        sources[name] = quantized_folder(tiny_cases[name], act_order=True, sym=False)
    outputs = [rescued(source, tmp_path / name, act_order="dense") for name, source in sources.items()]

    script = Path(__file__).with_name("score_tokens_in_vllm.py")
    scores_file = tmp_path / "scores.json"
    lab("vllm", "python", script, shared / "tools", TOKENS, scores_file, *outputs, env={"VLLM_PLUGINS": "judge"})

    gaps = {}
    for name, scores in zip(sources, read_json(scores_file), strict=True):
        gaps[name] = gap(np.array(scores), score_in_transformers(sources[name]))
    print("largest gaps:", gaps)
    assert max(gaps.values()) < TINY, gaps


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
    folders = sources + outputs
    scores = dict(zip(folders, score("gptqmodel", folders), strict=True))
    for source, output in zip(sources, outputs, strict=True):
        allowed = LOSSY if "act_order" in requests[source.name] else TINY
        assert gap(scores[output], scores[source]) < allowed, source.name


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
    theirs, control, *carried = score("gptqmodel", [source, dropped, *outputs])
    assert [gap(ours, theirs) for ours in carried] == [0, 0]
    assert gap(control, theirs) > TINY
