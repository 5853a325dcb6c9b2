"""Models on the Hub as sources, with huggingface-hub's real client against a mock Hub on loopback."""

import damage as d
import pytest
from mock_hub import CARD, TOKEN, rules_in, running_hub
from support import make_checkpoint, read_json

import gptqkit
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as server:
        yield server


@pytest.fixture
def model(tmp_path):
    folder = make_checkpoint(tmp_path / "model")
    d.together(d.write("README.md", CARD), d.tokenizer(127))(folder)
    return folder


def header_bytes(shard):
    return 8 + int.from_bytes(shard.read_bytes()[:8], "little")


def test_headers_are_read_by_range(hub, model, tmp_path):
    d.sharded(model)
    hub.publish("org/model", model)
    needed = sum(PROBE_BYTES + header_bytes(model / name) for name in d.SHARDS)
    commands = (
        ("validate", "org/model", "--headers-only", "--for", "vllm"),
        ("inspect", "org/model"),
        ("convert", "org/model", tmp_path / "out", "--to", "marlin", "--dry-run"),
    )
    for command in commands:
        hub.weight_bytes_sent = 0
        code, _ = hub.run(*command)
        assert code == 0
        assert 0 < hub.weight_bytes_sent <= needed
    assert hub.tokens == {f"Bearer {TOKEN}"}


def test_range_request_is_tried_again(hub, model):
    hub.publish("org/model", model)
    hub.ranges_to_fail = 1
    code, _ = hub.run("validate", "org/model", "--headers-only")
    assert (code, hub.ranges_to_fail) == (0, 0)


def test_mirror_that_ignores_ranges(hub, model):
    hub.publish("org/model", model)
    hub.heeds_ranges = False
    code, report = hub.run("validate", "org/model", "--headers-only")
    assert (code, rules_in(report)) == (0, {"check-skipped"})


@pytest.mark.parametrize("lists_sizes", [True, False], ids=["hub", "mirror"])
def test_truncated_upload_is_seen_from_its_header(hub, model, lists_sizes):
    hub.lists_sizes = lists_sizes
    d.rewrite(d.FILE, lambda data: data[:-9])(model)
    hub.publish("org/model", model)
    code, report = hub.run("validate", "org/model", "--headers-only")
    assert (code, rules_in(report)) == (1, {"shard-corrupt", "check-skipped"})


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


def test_pickles_beside_safetensors_are_not_downloaded(hub, model):
    hub.publish("org/model", model)
    hub.repos["org/model"]["pytorch_model[1].bin"] = b"the same weights again"
    code, _ = hub.run("validate", "org/model")
    assert (code, hub.weight_bytes_sent) == (0, (model / d.FILE).stat().st_size)
