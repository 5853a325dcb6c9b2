"""The recipe of docs/architecture.md for a family: one new file and one line, and every command knows it."""

from pathlib import Path

import damage as d
import numpy as np
import pytest
from extension import extended_package, run_commands
from support import DOWN, LLAMA, copy_of, edit_tensors, make_checkpoint, set_config

import gptqkit

CONFIG = LLAMA | {"pad_token_id": 0}
FOLDING = ("--for", "vllm", "--act-order", "plugin", "--tp", "2")


@pytest.fixture
def exaone(tmp_path):
    """An act-order Llama, given EXAONE 4's norms."""
    folder = make_checkpoint(tmp_path / "model", CONFIG, act_order=True)
    set_config(folder, model_type="exaone4", architectures=["Exaone4ForCausalLM"])
    d.rename(("input_layernorm", "post_feedforward_layernorm"))(folder)
    with edit_tensors(folder) as tensors:
        for layer in range(CONFIG["num_hidden_layers"]):
            tensors[f"model.layers.{layer}.self_attn.q_norm.weight"] = np.ones(64, np.float16)
            tensors[f"model.layers.{layer}.self_attn.k_norm.weight"] = np.ones(64, np.float16)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: org/base\n---\n")
    d.tokenizer(100)(folder)
    return folder


def test_unlisted_family_is_not_folded(exaone, tmp_path):
    report = gptqkit.convert(exaone, tmp_path / "out", engine="vllm", act_order="dense")
    assert report.ok
    assert "fold" not in report.proof.rewrites


def test_every_command_knows_a_family_added_by_the_recipe(exaone, tmp_path):
    source = Path(__file__).with_name("toy_family.py").read_text()
    package = extended_package(
        tmp_path,
        "formats/architectures/families/toy.py",
        source,
        "formats/architectures/registry.py",
        '"qwen",',
        '"toy",',
    )
    damaged = copy_of(exaone, tmp_path / "damaged")
    d.drop(DOWN)(damaged)
    commands = {
        "validate": ["validate", exaone, "--strict"],
        "validate damaged": ["validate", damaged],
        "inspect": ["inspect", exaone],
        "convert": ["convert", exaone, tmp_path / "out", *FOLDING],
        "verify": ["verify", exaone, tmp_path / "out"],
        "probe": ["probe", exaone, "--length", "8"],
        "upload": ["upload", exaone, "org/model", "--dry-run"],
        "explain": ["explain"],
        "demo": ["demo"],
    }
    outcomes = run_commands(package, [[*command, "--format", "json"] for command in commands.values()])
    reports = {name: outcome.output for name, outcome in zip(commands, outcomes, strict=True)}

    assert [name for name, report in reports.items() if not report["ok"]] == ["validate damaged"]
    (finding,) = reports["validate damaged"]["findings"]
    assert (finding["rule"], finding["tensor"]) == ("missing-tensor", DOWN)
    # Only a listed family's MLPs are known well enough to fold.
    assert reports["convert"]["proof"]["rewrites"] == {"fold": 2}
    assert reports["verify"]["proof"]["rewrites"] == {"fold": 2}
