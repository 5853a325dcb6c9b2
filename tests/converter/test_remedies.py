"""A conversion is suggested only if it works, and does what was said of it."""

import json
import re
import shlex
from pathlib import Path

import damage
import numpy as np
import pytest
from command_line import run_line
from support import LLAMA, Q_PROJ, make_checkpoint

import gptqkit

COMMAND = re.compile(r"`(gptqkit convert [^`]+)`")
NINE_HEADS = LLAMA | {"hidden_size": 1152, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 1}
PROOFS = {"exact": "equal", "one rounding": "equal after one rounding", "lossy": "lossy"}


def judged(source, **target):
    (checkpoint,) = gptqkit.validate(source, **target).checkpoints
    (verdict,) = checkpoint.verdicts
    errors = [finding for finding in checkpoint.findings if finding.severity == "error"]
    return verdict, errors


def follow(command):
    """Paste a command. Returns its result and the folder that it was to write."""
    program, *arguments = shlex.split(command)
    assert program == "gptqkit"
    return run_line(shlex.join([*arguments, "--overwrite", "--format", "json"])), arguments[2]


@pytest.mark.parametrize(
    ("scheme", "target", "exactness"),
    [
        ({"sym": False}, {"engine": "vllm@0.35", "gpu": "Tesla T4", "tp": 2}, ["exact"]),
        ({"act_order": True}, {"engine": "vllm@0.35"}, ["exact", "one rounding", "lossy"]),
        ({"act_order": True}, {"engine": "lmdeploy@0.18"}, ["one rounding"]),
        ({"bits": 8}, {"engine": "exllamav2"}, ["one rounding"]),
    ],
)
def test_each_remedy_does_what_it_says(tmp_path, scheme, target, exactness):
    source = make_checkpoint(tmp_path / "my model", **scheme)
    verdict, errors = judged(source, **target)

    assert [remedy.exactness for remedy in verdict.remedies] == exactness
    for error in errors:
        assert COMMAND.findall(error.fix) == [remedy.command for remedy in verdict.remedies]
    for remedy in verdict.remedies:
        result, output = follow(remedy.command)
        assert result.exit_code == 0
        assert json.loads(result.stdout)["proof"]["verdict"] == PROOFS[remedy.exactness]
        assert (Path(output) / "model.safetensors").stat().st_size == pytest.approx(remedy.bytes, rel=0.05)
        engine = "vllm+gptqkit@0.35" if remedy.choice == "--act-order plugin" else target["engine"]
        assert judged(output, **target | {"engine": engine})[0].status == "served"


def test_heads_that_do_not_divide_get_no_conversion(tmp_path):
    source = make_checkpoint(tmp_path / "model", NINE_HEADS)
    verdict, errors = judged(source, engine="vllm@0.35", tp=2)
    refusal = gptqkit.convert(source, tmp_path / "out", engine="vllm@0.35", tp=2)

    assert verdict.status == "refused"
    assert verdict.remedies == ()
    assert not refusal.ok
    assert errors
    assert not [finding for finding in [*errors, *refusal.findings] if COMMAND.search(finding.fix)]


def test_another_fault_beside_an_impossible_tp_is_cured_at_a_possible_one(tmp_path):
    source = make_checkpoint(tmp_path / "model", sym=False)
    verdict, errors = judged(source, engine="vllm@0.35", tp=3)
    (command,) = [command for error in errors for command in COMMAND.findall(error.fix)]
    result, output = follow(command)

    assert verdict.remedies == ()
    assert result.exit_code == 0
    assert judged(output, engine="vllm@0.35", tp=2)[0].status == "served"


def test_a_damaged_checkpoint_gets_no_conversion(tmp_path):
    source = make_checkpoint(tmp_path / "model", sym=False)
    damage.assign(f"{Q_PROJ}.scales", (0, 0), np.nan)(source)
    verdict, errors = judged(source, engine="vllm@0.35")

    assert verdict.remedies == ()
    assert not [error for error in errors if COMMAND.search(error.fix)]


def test_inspect_has_the_remedies_that_validate_has(tmp_path):
    source = make_checkpoint(tmp_path / "model", sym=False)
    verdict, _ = judged(source, engine="vllm")
    inspected = {verdict.engine: verdict for verdict in gptqkit.inspect(source).verdicts}

    assert verdict.remedies
    assert inspected["vllm"].remedies == verdict.remedies
    assert not [verdict for verdict in inspected.values() if verdict.status == "served" and verdict.remedies]


def test_the_suggested_folder_is_free(tmp_path):
    source = make_checkpoint(tmp_path / "model", sym=False)
    (tmp_path / "model-fixed").mkdir()
    (remedy,) = judged(source, engine="vllm@0.35")[0].remedies

    assert not Path(shlex.split(remedy.command)[3]).exists()
