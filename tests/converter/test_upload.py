"""`upload`, with huggingface-hub's real client against a mock Hub on loopback."""

import os

import damage as d
import pytest
from mock_hub import CARD, TOKEN, rules_in, running_hub
from support import Q_PROJ, make_checkpoint, rules

import gptqkit
from gptqkit.converter.stale_files import stale_files
from gptqkit.formats.receipt import sha256_of
from gptqkit.formats.sources.hub_upload import Push
from gptqkit.validators.rules import publishing


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as server:
        yield server


@pytest.fixture
def model(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.together(d.write("README.md", CARD), d.tokenizer(127))(folder)
    return folder


def test_upload_pushes_every_visible_file(hub, model):
    d.write(".env", TOKEN.encode())(model)
    code, report = hub.run("upload", model, "org/new", "--private", "--for", "vllm")
    assert (code, report["findings"], hub.private) == (0, [], {"org/new"})
    assert hub.repos["org/new"] == {path.name: path.read_bytes() for path in model.iterdir() if path.name != ".env"}
    assert hub.run("upload", model, "org/new")[0] == 0


def test_pull_request_leaves_main_alone(hub, model):
    hub.repos["org/theirs"] = {}
    code, report = hub.run("upload", model, "org/theirs", "--create-pr")
    assert (code, hub.repos["org/theirs"], len(hub.pull_requests)) == (0, {}, 1)
    assert report["url"].endswith("/discussions/1")


def test_private_is_not_pushed_to_a_public_repository(hub, model):
    hub.repos["org/public"] = {}
    code, _ = hub.run("upload", model, "org/public", "--private")
    assert (code, hub.repos["org/public"]) == (2, {})


@pytest.mark.parametrize(
    ("edit", "flags", "code"),
    [
        (d.assign(f"{Q_PROJ}.scales", (0, 0), float("nan")), [], 1),
        (d.together(), ["--for", "vllm", "--tp", "3"], 1),
        (d.write("train.log", b"step 1"), ["--strict"], 1),
        (d.together(), ["--dry-run", "--delete-stale"], 0),
    ],
)
def test_hub_is_not_contacted_without_a_pass(hub, model, edit, flags, code):
    edit(model)
    assert (hub.run("upload", model, "org/new", *flags)[0], hub.requests) == (code, [])


@pytest.mark.parametrize("name", [d.FILE, "config.json"])
def test_hubs_copy_is_compared(hub, model, name):
    hub.corrupted_file = name
    code, report = hub.run("upload", model, "org/new")
    places = [(finding["rule"], finding["file"]) for finding in report["findings"]]
    assert (code, places) == (1, [("upload-mismatch", name)])


STALE = [
    *d.SHARDS,
    d.INDEX,
    "pytorch_model.bin",
    "adapter_config.json",
    "adapter_model.safetensors",
    "triton_models/weights/config.yaml",
    "quantize_config.json",
    "gptqkit.json",
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
    "generation_config.json",
    "merges.txt",
    "tokenizer.model",
    "modeling_old.py",
    "preprocessor_config.json",
    "some_future_loaders.cfg",
]
HARMLESS = [".gitattributes", "LICENSE", "USE_POLICY.md", "plot.png", "eval_results.json", "original/model.pth"]


@pytest.fixture
def old_files(hub):
    """What org/old holds before the upload."""
    files = dict.fromkeys([*STALE, *HARMLESS, "config.json"], b"old")
    hub.repos["org/old"] = dict(files)
    return files


@pytest.mark.parametrize("flags", [[], ["--create-pr", "--ignore", "upload-mismatch"]])
def test_stale_files_stop_the_upload_before_any_commit(hub, model, old_files, flags):
    code, report = hub.run("upload", model, "org/old", *flags)
    assert (code, rules_in(report), report["stale"]) == (1, {"upload-mismatch"}, sorted(STALE))
    assert (hub.commits, hub.blobs, hub.repos["org/old"]) == (0, {}, old_files)


@pytest.mark.parametrize("flags", [[], ["--create-pr"]])
def test_stale_files_are_deleted_in_the_same_commit(hub, model, old_files, flags):
    code, report = hub.run("upload", model, "org/old", "--delete-stale", *flags)
    assert (code, hub.commits, report["stale"]) == (0, 1, sorted(STALE))
    pushed = {path.name: path.read_bytes() for path in model.iterdir()}
    assert hub.files("org/old", report["commit"]) == pushed | dict.fromkeys(HARMLESS, b"old")
    assert (hub.repos["org/old"] == old_files) == bool(flags)


def test_subfolder_counts_where_the_push_has_weights_in_it():
    on_hub = ["draft/model.bin", "draft/README.md", "other/model.bin"]
    assert stale_files(on_hub, [d.FILE, "draft/model.safetensors"]) == ("draft/model.bin",)


def test_commit_is_pinned_to_what_was_listed(hub, model):
    hub.repos["org/old"] = {}
    hub.committed_meanwhile = {"pytorch_model.bin": b"theirs"}
    code, _ = hub.run("upload", model, "org/old", "--delete-stale")
    assert (code, hub.repos["org/old"]) == (2, hub.committed_meanwhile)


def test_file_that_changes_after_validation_is_not_pushed(model, monkeypatch):
    def touch_and_hash(file):
        d.write("README.md", CARD + b"More.")(model)
        return sha256_of(file)

    monkeypatch.setattr("gptqkit.converter.upload.sha256_of", touch_and_hash)
    monkeypatch.setattr(Push, "send", lambda *arguments: pytest.fail("The changed folder was pushed."))
    report = gptqkit.upload(model, "org/new")
    assert (report.ok, rules(report), report.commit) == (False, {"source-changed"}, None)


def linked_from_outside(folder):
    (folder.parent / "private.txt").write_text("mine")
    os.symlink(folder.parent / "private.txt", folder / "notes.txt")


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        (None, d.write("tokenizer.json", {"model": {"vocab": {"/home/user/": 1}}})),
        ("card-missing", d.remove("README.md")),
        ("card-missing", d.write("README.md", b"# No metadata")),
        ("license-missing", d.write("README.md", CARD.replace(b"license", b"other"))),
        ("base-model-missing", d.write("README.md", CARD.replace(b"base_model", b"other"))),
        ("tokenizer-missing", d.remove("tokenizer.json")),
        ("publish-pickle", d.write("training_args.bin", b"\x80\x02")),
        ("publish-clutter", d.write("quantize.log", b"done")),
        ("secret-exposed", d.write("run.sh", f"export HF_TOKEN={TOKEN}".encode())),
        ("secret-exposed", linked_from_outside),
        ("local-path", d.config(_name_or_path="/home/user/models/base")),
    ],
)
def test_publishing_rule(model, rule, edit):
    edit(model)
    report = gptqkit.upload(model, "org/new", dry_run=True)
    assert rules(report) == ({rule} if rule else set())
    assert TOKEN not in str(report)


def test_oversized_shard(model, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_FILE_BYTES", (model / d.FILE).stat().st_size - 1)
    assert rules(gptqkit.upload(model, "org/new", dry_run=True)) == {"shard-oversized"}
