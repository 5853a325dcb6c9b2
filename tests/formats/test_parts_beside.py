"""A tower or draft layers in a file that the index does not name."""

import hashlib
import shutil

import damage
import numpy as np
import pytest
from support import copy_of, edit_json, edit_tensors, faults_of, load, quantize, read_json, rules, save

import gptqkit

QWEN = "gptqmodel-qwen3_5-mtp"
GLM = "rounded-glm4_moe-mtp"
BESIDE = "model_extra_tensors.safetensors"


def split_off(shared, family, prefix, path, indexed=True, stored_under=""):
    """A copy of a real checkpoint, with the tensors of one prefix in a file of their own."""
    folder = copy_of(shared / "families" / family, path)
    with edit_tensors(folder) as tensors:
        part = {stored_under + name: tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    if indexed:
        damage.sharded(folder)
    assert part
    save(part, folder / BESIDE)
    return folder


def draft_of_glm(shared):
    return f"model.layers.{read_json(shared / 'families' / GLM / 'config.json')['num_hidden_layers']}."


def causes(folder, rule):
    return [fault.cause for fault in faults_of(folder) if fault.rule.name == rule]


@pytest.mark.parametrize(
    ("family", "prefix", "stored_under"),
    [(QWEN, "mtp.", ""), (QWEN, "mtp.", "model."), (QWEN, "model.visual.", ""), (GLM, None, "")],
)
def test_a_part_is_read_and_brought_into_the_shards(family, prefix, stored_under, shared, tmp_path):
    source = split_off(shared, family, prefix or draft_of_glm(shared), tmp_path / "source", stored_under=stored_under)
    assert causes(source, "file-stray") == ["part beside the index"]
    assert rules(gptqkit.validate(source), "error") <= {"prefix-wrong"}

    out = tmp_path / "out"
    report = gptqkit.convert(source, out, to="gptq")
    assert report.ok, report.findings
    assert "file-stray" not in rules(report)
    assert not (out / BESIDE).exists()
    assert load(out).keys() == load(shared / "families" / family).keys()
    for original in (source, shared / "families" / family):
        assert gptqkit.verify(original, out, strict=not stored_under).ok
    assert gptqkit.verify(out, source).proof.verdict == gptqkit.verify(out, out).proof.verdict


def test_damage_in_the_file_is_found(shared, tmp_path):
    source = split_off(shared, QWEN, "mtp.", tmp_path / "source")
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    part = load(source / BESIDE)
    part["mtp.norm.weight"] = part["mtp.norm.weight"] + np.ones_like(part["mtp.norm.weight"])
    save(part, source / BESIDE)
    assert not gptqkit.verify(source, tmp_path / "out").ok

    del part["mtp.fc.weight"]
    save(part, source / BESIDE)
    assert "missing-tensor" in rules(gptqkit.validate(source), "error")


def test_an_output_that_has_the_file_copied_or_lacks_it_still_verifies(shared, tmp_path):
    source = split_off(shared, GLM, draft_of_glm(shared), tmp_path / "source")
    part = load(source / BESIDE)
    module = f"{draft_of_glm(shared)}self_attn.o_proj"
    packed = quantize(part.pop(f"{module}.weight").astype(np.float32).T, group_size=32)
    save(part | {f"{module}.{suffix}": values for suffix, values in packed.items()}, source / BESIDE)
    without = copy_of(source, tmp_path / "without")
    (without / BESIDE).unlink()
    out = tmp_path / "out"
    assert gptqkit.convert(without, out, to="gptq-v2", max_shard_size="100KB").ok
    assert rules(gptqkit.verify(source, out)) == {"file-unsettled"}

    # Its zero points are v1, and must not be read by the output's config.
    shutil.copy(source / BESIDE, out)
    content = (out / BESIDE).read_bytes()
    with edit_json(out / "gptqkit.json") as receipt:
        receipt["files"][BESIDE] = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    assert causes(out, "file-stray") == ["not read"]
    assert gptqkit.verify(source, out).ok


def test_a_file_with_anything_else_stays_a_stray(shared, tmp_path):
    source = split_off(shared, QWEN, "mtp.", tmp_path / "source")
    save(load(source / BESIDE) | {"value_head.weight": np.ones((1, 8), np.float16)}, source / BESIDE)
    assert causes(source, "file-stray") == ["not read"]
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    assert (tmp_path / "out" / BESIDE).read_bytes() == (source / BESIDE).read_bytes()


@pytest.mark.parametrize(("prefix", "expected"), [("model.visual.", ["no index"]), ("mtp.", [])])
def test_without_an_index_only_what_transformers_needs_is_reported(prefix, expected, shared, tmp_path):
    source = split_off(shared, QWEN, prefix, tmp_path / "source", indexed=False)
    assert causes(source, "file-layout") == expected
