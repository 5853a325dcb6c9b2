"""Hub sources and `upload`, with huggingface-hub's real client against a mock Hub on loopback."""

import json
import os

import damage as d
import pytest
from mock_hub import running_hub
from support import Q_PROJ, make_checkpoint, read_json, rules, run_process

import gptqkit
from gptqkit.validators.rules import publishing

CARD = b"---\nlicense: apache-2.0\nbase_model: org/base\n---\n# A model\n"
TOKEN = "hf_" + "a" * 34


@pytest.fixture
def hub(tmp_path):
    with running_hub() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache/hub"), "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}

        def run(*arguments, **env):
            done = run_process(*arguments, "--format", "json", env=settings | env)
            assert TOKEN not in done.stdout + done.stderr
            return done.returncode, json.loads(done.stdout)

        server.run = run
        yield server


@pytest.fixture
def model(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.together(d.write("README.md", CARD), d.tokenizer(127))(folder)
    return folder


def found(report):
    return {finding["rule"] for finding in report["findings"]}


def test_headers_are_read_by_range(hub, model, tmp_path):
    d.sharded(model)
    hub.publish("org/model", model)
    commands = (
        ("validate", "org/model", "--headers-only", "--for", "vllm"),
        ("inspect", "org/model"),
        ("convert", "org/model", tmp_path / "out", "--to", "marlin", "--dry-run"),
    )
    for command in commands:
        hub.weight_bytes_sent = 0
        assert hub.run(*command)[0] == 0
        headers = sum(8 + int.from_bytes((model / name).read_bytes()[:8], "little") for name in d.SHARDS)
        assert 0 < hub.weight_bytes_sent <= headers + 2 * 512
    assert hub.tokens == {f"Bearer {TOKEN}"}


@pytest.mark.parametrize("lists_sizes", [True, False], ids=["hub", "mirror"])
def test_truncated_upload_is_seen_from_its_header(hub, model, lists_sizes):
    hub.lists_sizes = lists_sizes
    d.rewrite(d.FILE, lambda data: data[:-9])(model)
    hub.publish("org/model", model)
    code, report = hub.run("validate", "org/model", "--headers-only")
    assert (code, found(report)) == (1, {"shard-corrupt", "check-skipped"})


def test_download_goes_through_the_cache_and_then_works_offline(hub, model, tmp_path):
    hub.publish("org/model", model)
    assert hub.run("convert", "org/model", tmp_path / "out", "--to", "exllama")[0] == 0
    source = read_json(tmp_path / "out" / "gptqkit.json")["source"]
    assert (source["name"], len(source["revision"])) == ("org/model", 40)
    hub.requests.clear()
    assert hub.run("verify", "org/model", tmp_path / "out", HF_HUB_OFFLINE="1")[0] == 0
    assert hub.requests == []
    (snapshot,) = tmp_path.glob("cache/hub/*/snapshots/*")
    assert (snapshot / d.FILE).is_symlink()
    assert gptqkit.upload(snapshot, "org/copy", dry_run=True).ok


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["org/gated"], {}, "is gated"),
        (["org/missing"], {}, "was not found"),
        (["org/busy"], {}, "rate-limiting"),
        (["org/model", "--revision", "nowhere"], {}, "no such revision"),
        (["org/model"], {"HF_HUB_OFFLINE": "1"}, "offline mode"),
    ],
)
def test_hub_failure_is_explained(hub, model, arguments, env, words):
    hub.publish("org/model", model)
    code, report = hub.run("validate", *arguments, **env)
    assert (code, found(report)) == (2, {"cannot-run"})
    assert words in report["findings"][0]["message"]


def test_upload_pushes_every_visible_file(hub, model):
    d.write(".env", TOKEN.encode())(model)
    code, report = hub.run("upload", model, "org/new", "--private", "--for", "vllm")
    assert (code, report["findings"], hub.private) == (0, [], {"org/new"})
    assert hub.repos["org/new"] == {x.name: x.read_bytes() for x in model.iterdir() if x.name != ".env"}
    assert hub.run("upload", model, "org/new")[0] == 0


def test_pull_request_leaves_main_alone(hub, model):
    hub.repos["org/theirs"] = {}
    code, report = hub.run("upload", model, "org/theirs", "--create-pr")
    assert (code, hub.repos["org/theirs"], len(hub.pull_requests)) == (0, {}, 1)
    assert report["url"].endswith("/discussions/1")


def test_private_is_not_pushed_to_a_public_repository(hub, model):
    hub.repos["org/public"] = {}
    assert (hub.run("upload", model, "org/public", "--private")[0], hub.repos["org/public"]) == (2, {})


@pytest.mark.parametrize(
    ("edit", "flags", "code"),
    [
        (d.assign(f"{Q_PROJ}.scales", (0, 0), float("nan")), [], 1),
        (d.together(), ["--for", "vllm", "--tp", "3"], 1),
        (d.write("train.log", b"step 1"), ["--strict"], 1),
        (d.together(), ["--dry-run"], 0),
    ],
)
def test_hub_is_not_contacted_without_a_pass(hub, model, edit, flags, code):
    edit(model)
    assert (hub.run("upload", model, "org/new", *flags)[0], hub.requests) == (code, [])


@pytest.mark.parametrize("name", [d.FILE, "config.json"])
def test_hubs_copy_is_compared(hub, model, name):
    hub.corrupts = name.__eq__
    code, report = hub.run("upload", model, "org/new")
    assert (code, [(x["rule"], x["file"]) for x in report["findings"]]) == (1, [("upload-mismatch", name)])


def test_older_weights_on_the_hub_are_reported(hub, model):
    hub.repos["org/old"] = {d.SHARDS[0]: b"old"}
    assert found(hub.run("upload", model, "org/old")[1]) == {"upload-mismatch"}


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
