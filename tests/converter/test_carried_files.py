"""Every file of a source is converted, copied, or named in a warning."""

import os

import damage
import numpy as np
import pytest
from mock_hub import running_hub
from support import DOWN, Q_PROJ, kinds, load, make_checkpoint, read_json, rules, save

import gptqkit

INDEX = "model.safetensors.index.json"
DRAFT = {"mtp.fc.weight": np.ones((4, 4), np.float16)}


def put(folder, name, content=b"content"):
    """Add a file of bytes, or of tensors."""
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        save(content, path)
    else:
        path.write_bytes(content)


def lora(module):
    return {f"base_model.model.{module}.lora_A.weight": np.ones((4, 256), np.float16)}


def left_out(report):
    return {finding.file for finding in report.findings if finding.rule == "file-left-out"}


@pytest.fixture
def source(tmp_path):
    """A checkpoint with an index, so that weights may lie beside it."""
    assert gptqkit.convert(
        make_checkpoint(tmp_path / "plain"), tmp_path / "source", to="gptq", max_shard_size="200KB"
    ).ok
    (tmp_path / "source" / "gptqkit.json").unlink()
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("adapter_model.safetensors", lora(Q_PROJ)),
        ("eora/adapter_model.safetensors", lora(DOWN)),
        ("2_Dense/model.safetensors", DRAFT),
        ("2_Dense/pytorch_model.bin", b"a pickle"),
        ("draft/model.safetensors.index.json", b"{}"),
        ("mtp.safetensors", DRAFT),
        ("model-mtp.safetensors", DRAFT),
        ("mm_projector.bin", b"a pickle"),
        ("original/params.json", b"{}"),
        (".gitattributes", b"*.bin lfs"),
    ],
)
def test_what_keeps_its_meaning_is_copied(source, out, name, content):
    put(source, name, content)
    assert rules(gptqkit.convert(source, out, to="gptq")) <= {"file-stray"}
    assert (out / name).read_bytes() == (source / name).read_bytes()
    assert rules(gptqkit.validate(out)) == rules(gptqkit.validate(source))
    report = gptqkit.verify(source, out, strict=True)
    assert (report.ok, report.proof.verdict) == (True, "equal")


def test_weights_beside_one_shard_are_kept_apart_by_an_index(source, out):
    put(source, "mtp.safetensors", DRAFT)
    gptqkit.convert(source, out, to="gptq")
    assert set(read_json(out / INDEX)["weight_map"].values()) == {"model.safetensors"}


@pytest.mark.parametrize(
    "name",
    [
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "consolidated.safetensors",
        "model-00001-of-00099.safetensors",
        "original/consolidated.00.pth",
        "onnx/model.onnx_data",
        "model.Q4_K_M.gguf",
        "training_args.bin",
        "checkpoint-500/model.safetensors",
        ".env",
    ],
)
@pytest.mark.parametrize("dry_run", [False, True])
def test_what_is_left_out_is_named(source, out, name, dry_run):
    put(source, name)
    report = gptqkit.convert(source, out, to="gptq", dry_run=dry_run)
    assert (report.ok, left_out(report)) == (True, {name})
    assert not (out / name).exists()
    if not dry_run:
        assert gptqkit.verify(source, out, strict=True).ok


def test_output_of_a_folder_with_logs_can_be_published(source, out):
    logs = ["quant_log.csv", "quantize.log", "nohup.out", "wandb/run-1/config.yaml", "config.json.bak"]
    damage.ready_to_publish(source)
    for name in logs:
        put(source, name)
    put(source, "eval_results.json", b'{"model": "/home/user/model"}')
    put(source, "results.json", b'{"perplexity": 7.1}')
    report = gptqkit.convert(source, out, to="gptq")
    assert (rules(report, "info"), left_out(report)) == ({"clutter-left-out"}, {"eval_results.json"})
    assert [name for name in (*logs, "results.json") if (out / name).exists()] == ["results.json"]
    assert gptqkit.upload(out, "org/new", dry_run=True, strict=True).ok
    assert gptqkit.verify(source, out, strict=True).ok


def test_many_files_left_out_are_all_named(source, out):
    names = [f"model.Q{bits}.gguf" for bits in range(2, 9)]
    for name in names:
        put(source, name)
    (finding,) = gptqkit.convert(source, out, to="gptq").findings
    assert all(name in finding.message for name in names)


@pytest.mark.parametrize(("extra", "verdict"), [({}, "equal"), (DRAFT, "tensors equal")])
def test_weights_that_would_mix_with_the_new_ones_are_left_out(source, out, tmp_path, extra, verdict):
    put(source, "old.safetensors", load(tmp_path / "plain") | extra)
    assert left_out(gptqkit.convert(source, out, to="gptq")) == {"old.safetensors"}
    assert gptqkit.verify(source, out).proof.verdict == verdict


@pytest.mark.parametrize("name", [".git/HEAD", ".cache/huggingface/x", ".DS_Store", "recipe.yaml", "__pycache__/a.pyc"])
def test_what_is_harmless_needs_no_warning(source, out, name):
    put(source, name)
    assert rules(gptqkit.convert(source, out, to="gptq")) == set()
    assert not (out / name).exists()


def test_links_and_special_files(source, out, tmp_path):
    put(source, "real/notes.md")
    put(source, ".git/config")
    put(source, ".private/key")
    put(tmp_path, "elsewhere/mine.txt")
    targets = {"inside": "real", "outside": "../elsewhere", "real/up": "..", "gone": "nowhere", "self": "self"}
    for name, target in (targets | {"history": ".git"}).items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    report = gptqkit.convert(source, out, to="gptq")
    assert left_out(report) == {"outside", "real/up", "inside/up", "gone", "self", "history", ".private", "pipe"}
    assert (out / "inside/notes.md").read_bytes() == b"content"
    verified = gptqkit.verify(source, out)
    assert verified.ok
    assert {"outside", "gone"} <= set(verified.proof.unsettled)


def test_one_weights_file_as_the_source_names_the_folders_beside_it(tmp_path, out):
    folder = make_checkpoint(tmp_path / "model")
    put(folder, "2_Dense/model.safetensors", DRAFT)
    assert left_out(gptqkit.convert(folder / "model.safetensors", out, to="gptq")) == {"2_Dense"}
    assert gptqkit.verify(folder / "model.safetensors", out, strict=True).ok


@pytest.mark.parametrize(("module", "expected"), [(DOWN, {"adapter-misfit"}), (Q_PROJ, set())])
def test_a_fold_spoils_an_adapter_of_the_mlp(tmp_path, out, module, expected):
    folder = make_checkpoint(tmp_path / "model", act_order=True)
    put(folder, "lora/adapter_model.safetensors", lora(module))
    report = gptqkit.convert(folder, out, engine="vllm@0.35", act_order="dense")
    assert "fold" in kinds(report)
    assert rules(report) & {"adapter-misfit"} == expected
    assert rules(gptqkit.verify(folder, out)) == expected


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_a_hub_source_is_like_the_same_folder(source, out, tmp_path, flags):
    put(source, "2_Dense/model.safetensors", DRAFT)
    unused = {"pytorch_model.bin", "consolidated.safetensors", "original/model.safetensors"}
    for name in (*unused, ".private/key", ".github/ci.yml"):
        put(source, name)
    with running_hub(tmp_path / "cache") as hub:
        files = [path for path in source.rglob("*") if path.is_file()]
        hub.repos["org/model"] = {str(path.relative_to(source)): path.read_bytes() for path in files}
        code, report = hub.run("convert", "org/model", out, "--to", "gptq", *flags)
    named = {finding["file"] for finding in report["findings"] if finding["rule"] == "file-left-out"}
    assert (code, named) == (0, unused | {".private"})
    assert not any(path.endswith(tuple(unused)) for _, path in hub.requests)
    assert (out / "2_Dense/model.safetensors").exists() == (not flags)
