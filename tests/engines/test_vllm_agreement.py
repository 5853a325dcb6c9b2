"""The vLLM profile against vLLM's own config classes, kernel choosers and weight loaders."""

import json
from pathlib import Path

import pytest
from support import DAMAGED, LLAMA, MIXTRAL, ROOT, make_checkpoint, read_json

import gptqkit

pytestmark = pytest.mark.engines
GPUS = ("sm70", "sm80", "sm90", "gfx942", "gfx1100", "gfx1201")
WIDE = LLAMA | {"hidden_size": 384, "intermediate_size": 768, "num_attention_heads": 6}
# What the real checkpoints lack.
MADE = {
    "three-groups": {"config": LLAMA | {"intermediate_size": 384}},
    "short-last-group": {"config": LLAMA | {"intermediate_size": 488}},
    "groups-of-96": {"config": WIDE, "group_size": 96},
    "groups-of-256": {"group_size": 256},
    "asymmetric-experts": {"config": MIXTRAL, "sym": False},
    "8-bit-experts": {"config": MIXTRAL, "bits": 8},
    "one-group-experts": {"config": MIXTRAL, "group_size": -1},
}


@pytest.fixture(scope="module")
def sources(shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    real = [path for path in sorted((shared / "checkpoints").iterdir()) if path.name not in DAMAGED]
    return real + [make_checkpoint(root / name, **settings) for name, settings in MADE.items()]


def disagreements(lab, scratch, cases):
    (scratch / "cases.json").write_text(json.dumps([(str(path), gpu, tp) for path, gpu, tp in cases]))
    script = Path(__file__).with_name("load_on_stubbed_gpus.py")
    lab("vllm", "python", script, scratch / "cases.json", scratch / "out.json", env={"VLLM_PLUGINS": "judge"})
    for (path, gpu, tp), real in zip(cases, read_json(scratch / "out.json"), strict=True):
        (ours,) = gptqkit.validate(path, engine="vllm@0.35.0", gpu=gpu, tp=tp).checkpoints[0].verdicts
        if "error" in real:
            agrees = ours.status == "refused"
        elif real["unloaded"]:
            agrees = ours.status == "silently wrong"
        else:  # whether a kernel then computes the right numbers cannot be seen here
            agrees = ours.status != "refused" and sorted(ours.kernels) == real["kernels"]
        if not agrees:
            yield f"{path.name} {gpu} TP {tp}: {ours.status} {ours.kernels} ({ours.reason}); vLLM: {str(real)[:300]}"


def test_verdicts_and_kernels_agree(lab, sources, tmp_path):
    cases = [(path, gpu, tp) for path in sources for gpu in GPUS for tp in (1, 2, 4)]
    assert not (found := list(disagreements(lab, tmp_path, cases))), "\n".join(found)
    assert f"{len(cases)} of {len(cases)}" in (ROOT / "docs" / "engines.md").read_text()


def test_rescued_checkpoints_load(lab, sources, tmp_path):
    cases = []
    for source in sources:
        for gpu, tp in (("sm80", 1), ("sm80", 2), ("gfx942", 2)):
            out = tmp_path / f"{source.name}-{gpu}-{tp}"
            report = gptqkit.convert(source, out, engine="vllm@0.35.0", gpu=gpu, tp=tp, act_order="requantize")
            assert report.ok, report.findings
            cases.append((out, gpu, tp))
    assert not (found := list(disagreements(lab, tmp_path, cases))), "\n".join(found)
