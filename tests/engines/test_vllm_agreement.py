"""The vLLM profile against vLLM's own config classes, kernel choosers and weight loaders."""

import os
import random

import pytest
from support import DAMAGED, LLAMA, MIXTRAL, make_checkpoint

import gptqkit

pytestmark = pytest.mark.engines
ENGINE = "vllm@0.35.0"
GPUS = ("sm70", "sm80", "sm90", "gfx942", "gfx1100", "gfx1201")
SEEDED_CASES = 150  # of 630, which GPTQKIT_SWEEP=all runs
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


def agrees(verdict, load):
    """Whether a kernel computes the right numbers cannot be seen here, so a clean load may be silently wrong too."""
    if "error" in load:
        return verdict.status == "refused"
    if load["unwritten"] or load["unread"]:
        return verdict.status == "silently wrong"
    return verdict.status in ("served", "silently wrong") and sorted(verdict.kernels) == load["kernels"]


def assert_agreement(cases, loads):
    disagreements = []
    for (path, gpu, tp), load in zip(cases, loads, strict=True):
        (verdict,) = gptqkit.validate(path, engine=ENGINE, gpu=gpu, tp=tp).checkpoints[0].verdicts
        if not agrees(verdict, load):
            ours = f"{verdict.status} {verdict.kernels} ({verdict.reason})"
            theirs = load.get("error") or [load["kernels"], load["unwritten"][:1], load["unread"][:1]]
            disagreements.append(f"{path.name} {gpu} TP {tp}: {ours}; vLLM: {theirs}")
    assert not disagreements, "\n".join(disagreements)


def test_verdicts_and_kernels_agree(load_in_vllm, sources):
    cases = [(path, gpu, tp) for path in sources for gpu in GPUS for tp in (1, 2, 4)]
    if os.environ.get("GPTQKIT_SWEEP") != "all":
        cases = random.Random(0).sample(cases, SEEDED_CASES)
    assert_agreement(cases, load_in_vllm(cases))


def test_rescued_checkpoints_load(load_in_vllm, sources, tmp_path):
    cases = []
    for source in sources:
        for gpu, tp in (("sm80", 1), ("sm80", 2), ("gfx942", 2)):
            out = tmp_path / f"{source.name}-{gpu}-{tp}"
            report = gptqkit.convert(source, out, engine=ENGINE, gpu=gpu, tp=tp, act_order="requantize")
            assert report.ok, report.findings
            cases.append((out, gpu, tp))
    assert_agreement(cases, load_in_vllm(cases))
