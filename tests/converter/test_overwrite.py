"""--overwrite replaces a checkpoint, and nothing that the user keeps in or around one."""

import os

import damage as d
import pytest
from output_support import contents, names_in
from support import make_checkpoint, read_json

import gptqkit
from gptqkit.converter.shards import Shard


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return folder


def assert_refused(source, destination, root, **options):
    """Both a run and a dry run refuse, and nothing under `root` changes. Returns the message."""
    before = contents(root)
    for dry_run in (True, False):
        with pytest.raises(gptqkit.CannotRunError) as raised:
            gptqkit.convert(source, destination, **{"to": "gptq", "overwrite": True, "dry_run": dry_run} | options)
    assert contents(root) == before
    return raised.value.message


def assert_replaced(source, destination):
    assert gptqkit.convert(source, destination, to="marlin", overwrite=True).ok
    receipt = read_json(destination / "gptqkit.json")
    assert receipt["layout"] == "marlin"
    assert {str(name) for name in contents(destination)} == {*receipt["files"], "gptqkit.json"}


@pytest.fixture(params=["plain", "ours"])
def checkpoint(request, source, tmp_path):
    """A destination that may be replaced as it is."""
    if request.param == "plain":
        return make_checkpoint(tmp_path / "out", seed=1)
    assert gptqkit.convert(source, tmp_path / "out", to="gptq").ok
    return tmp_path / "out"


@pytest.mark.parametrize(
    "names",
    [
        ["a/config.json", "a/model.safetensors", "b/model.safetensors"],
        ["config.json", "llama.safetensors", "qwen.safetensors"],
        ["README.md"],
        ["config.json", "data.bin"],
        ["adapter_config.json", "adapter_model.safetensors"],
        [".git/HEAD"],
    ],
)
def test_folder_that_is_no_checkpoint_is_kept(source, tmp_path, names):
    put(tmp_path / "out", *names)
    assert names[0].split("/")[0] in assert_refused(source, f"{tmp_path}/out/", tmp_path)


def test_what_was_added_to_a_checkpoint_is_kept(source, checkpoint, tmp_path):
    added = ["notes.txt", ".git/HEAD", ".env", "train.py", "adapter_model.safetensors", "tuned.safetensors"]
    for name in [*added, "model.gguf", "draft/config.json"]:
        put(checkpoint, name)
        assert name.split("/")[0] in assert_refused(source, checkpoint, tmp_path)
        (checkpoint / name).unlink()
    put(checkpoint, "__pycache__/modeling_x.cpython-311.pyc", ".cache/huggingface/download/config.json.metadata")
    assert_replaced(source, checkpoint)


def test_edited_card_is_kept_and_a_copied_one_is_replaced(tmp_path):
    source = put(make_checkpoint(tmp_path / "source"), "README.md", "docs/use.md")
    out = tmp_path / "out"
    assert gptqkit.convert(source, out, to="gptq").ok
    (source / "README.md").write_text("a newer card")
    assert_replaced(source, out)
    (out / "README.md").write_text("a finer card")
    assert "README.md" in assert_refused(source, out, tmp_path)


def test_plain_checkpoint_with_its_usual_files_is_replaced(source, tmp_path):
    out = make_checkpoint(tmp_path / "out", seed=1)
    d.sharded(out)
    put(out, "README.md", "LICENSE", ".gitattributes", "tokenizer.model", "merges.txt", "modeling_x.py")
    assert_replaced(source, out)


def test_unknown_file_is_replaced_only_if_the_source_has_it_or_its_like(tmp_path):
    source = put(make_checkpoint(tmp_path / "source"), "calibration.json", "notes.txt")
    out = make_checkpoint(tmp_path / "out", seed=1)
    d.together(d.write("calibration.json", {"samples": 128}), d.write("notes.txt", b"ours"))(out)
    assert "notes.txt" in assert_refused(source, out, tmp_path)
    put(out, "notes.txt")
    assert_replaced(source, out)


@pytest.mark.parametrize("edit", [d.unchanged, d.remove("gptqkit.json"), d.write("gptqkit.json", b"{")])
@pytest.mark.parametrize("layout", ["turbomind", "exllama"])
def test_earlier_output_is_replaced(source, tmp_path, layout, edit):
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok
    edit(tmp_path / "out")
    assert_replaced(source, tmp_path / "out")


def test_damaged_output_is_replaced(source, checkpoint):
    put(checkpoint, d.FILE, "config.json")
    assert_replaced(source, checkpoint)


def test_empty_folder_is_replaced(source, tmp_path):
    (tmp_path / "out").mkdir()
    assert_replaced(source, tmp_path / "out")


def test_link_is_judged_by_its_target(source, checkpoint, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(checkpoint)
    assert_replaced(source, link)
    assert link.is_symlink()
    put(checkpoint, "notes.txt")
    assert_refused(source, link, tmp_path)


def test_links_in_a_checkpoint_are_not_followed(source, checkpoint, tmp_path):
    blob = (checkpoint / d.FILE).rename(tmp_path / "blob")
    (checkpoint / d.FILE).symlink_to(blob)
    before = blob.read_bytes()
    assert_replaced(source, checkpoint)
    assert blob.read_bytes() == before


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("place", ["snapshots/abc", "snapshots/new", "snapshots/abc/marlin", "."])
def test_folder_of_the_hub_caches_shape_is_left_alone(source, tmp_path, place, overwrite):
    repository = tmp_path / "elsewhere/models--org--name"
    make_checkpoint(repository / "snapshots/abc")
    assert_refused(source, repository / place, tmp_path, overwrite=overwrite)
    (tmp_path / "link").symlink_to(repository)
    assert_refused(source, tmp_path / "link" / place, tmp_path, overwrite=overwrite)


@pytest.mark.parametrize(("variable", "inside"), [("HF_HOME", "hf/hub/out"), ("HF_HUB_CACHE", "hf/out")])
def test_configured_hub_cache_is_left_alone(source, tmp_path, monkeypatch, variable, inside):
    monkeypatch.setenv(variable, str(tmp_path / "hf"))
    assert_refused(source, tmp_path / inside, tmp_path)


def test_file_that_appears_during_the_run_is_kept(source, checkpoint, tmp_path, monkeypatch):
    real_create = Shard.create

    def create(shard, root):
        put(checkpoint, "notes.txt")
        real_create(shard, root)

    before = contents(checkpoint)
    monkeypatch.setattr(Shard, "create", create)
    with pytest.raises(gptqkit.CannotRunError):
        gptqkit.convert(source, checkpoint, to="marlin", overwrite=True)
    (checkpoint / "notes.txt").unlink()
    assert contents(checkpoint) == before
    assert names_in(tmp_path) == ["out", "source"]


@pytest.mark.parametrize("name", ["", "/notes.txt", "/output/notes.txt", "/previous/notes.txt"])
def test_work_folder_that_is_not_ours_is_kept(source, tmp_path, name):
    put(tmp_path, f".out.gptqkit-partial{name}")
    assert_refused(source, tmp_path / "out", tmp_path)


def test_rescale_file_in_the_destination_is_kept(source, tmp_path, monkeypatch):
    out = put(make_checkpoint(tmp_path / "out"), "params.json")
    monkeypatch.setattr("gptqkit.converter.request.read_exponents", lambda path: {})
    assert "--rescale-from" in assert_refused(source, out, tmp_path, rescale_from=out / "params.json")


def test_failure_to_tidy_up_does_not_fail_a_published_output(source, tmp_path, monkeypatch):
    def busy(path, **_):
        raise OSError(16, os.strerror(16))

    monkeypatch.setattr(os, "rmdir", busy)
    assert gptqkit.convert(source, tmp_path / "out", to="marlin").ok
