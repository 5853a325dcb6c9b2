"""A Hub that fails now and then, or altogether: the mock Hub on loopback, and huggingface-hub's real client."""

import shutil
import socket

import damage as d
import pytest
from mock_hub import CARD, CUT_SHORT, DROPPED, SILENT, commit_of, rules_in, running_hub
from support import make_checkpoint, read_json

REPO = "org/model"


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    """A repository's files, and a cache into which `validate` has downloaded them."""
    folder = tmp_path_factory.mktemp("downloaded")
    model = make_checkpoint(folder / "model")
    d.together(d.write("README.md", CARD), d.tokenizer(127), d.sharded, d.write("model.gguf", b"GGUF"))(model)
    with running_hub(folder / "cache") as server:
        server.publish(REPO, model)
        assert server.run("validate", REPO)[0] == 0
    return server.repos[REPO], server.cache


@pytest.fixture
def hub(tmp_path, downloaded):
    with running_hub(tmp_path / "cache") as server:
        server.repos[REPO] = dict(downloaded[0])
        yield server


@pytest.fixture
def snapshot(hub, downloaded):
    """Give the Hub's clients a full cache."""
    shutil.copytree(downloaded[1], hub.cache, symlinks=True)
    (folder,) = hub.cache.glob("hub/*/snapshots/*")
    return folder


def in_turn(troubles, when):
    """Trouble for the next few requests of one kind. It empties the list."""
    return lambda request: troubles.pop(0) if troubles and when(request) else None


def is_range(request):
    return "Range" in request.headers


def is_listing(request):
    return "blobs=" in request.path


@pytest.mark.parametrize("kind", [is_range, is_listing])
def test_request_is_tried_again_after_the_wait_that_the_hub_asks_for(hub, kind):
    troubles = [429, 502, DROPPED, CUT_SHORT]
    hub.trouble = in_turn(troubles, kind)
    hub.retry_after = 40
    code, report = hub.run("validate", REPO, "--headers-only")
    assert (code, rules_in(report), troubles) == (0, {"check-skipped"}, [])
    assert [wait >= 40 for wait in hub.waits[:3]] == [True, True, False]


@pytest.mark.parametrize("trouble", [503, CUT_SHORT])
def test_range_that_never_arrives_is_no_fault_of_the_checkpoint(hub, trouble):
    hub.trouble = lambda request: trouble if is_range(request) else None
    code, report = hub.run("validate", REPO, "--headers-only")
    assert (code, rules_in(report)) == (2, {"cannot-run"})


def test_download_outlasts_a_failure_of_the_clients_own_listing(hub):
    troubles = [429, 500]
    hub.trouble = in_turn(troubles, lambda request: "/tree/" in request.path)
    assert (hub.run("validate", REPO)[0], troubles) == (0, [])


def test_one_bad_answer_does_not_bring_an_older_revision_from_the_cache(hub, snapshot, tmp_path):
    hub.repos[REPO]["README.md"] += b"A new release."
    troubles = [503, None, 503]  # our listing, twice, and then the client's own
    hub.trouble = in_turn(troubles, lambda request: "/api/" in request.path)
    assert hub.run("convert", REPO, tmp_path / "out", "--to", "gptq")[0] == 0
    assert read_json(tmp_path / "out" / "gptqkit.json")["source"]["revision"] == commit_of(hub.repos[REPO])


@pytest.mark.parametrize("trouble", [503, DROPPED, SILENT])
def test_cached_model_survives_an_outage(hub, snapshot, trouble):
    hub.trouble = lambda request: trouble
    code, report = hub.run("validate", REPO, "--strict", HF_HUB_ETAG_TIMEOUT="1")
    assert (code, rules_in(report)) == (0, {"hub-cache-used"})
    assert snapshot.name in report["findings"][0]["message"]


def test_cache_that_an_engine_filled_survives_a_refused_connection(hub, snapshot):
    (snapshot / "README.md").unlink()
    # A port of our own that is bound, but does not listen, refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, report = hub.run("validate", REPO, HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (code, rules_in(report), hub.waits) == (0, {"hub-cache-used"}, [])


@pytest.mark.parametrize(
    ("removed", "has_listing", "expected"),
    [
        (["tokenizer.json"], True, (2, {"cannot-run"})),
        (d.SHARDS[:1], False, (2, {"cannot-run"})),
        (d.SHARDS, False, (2, {"cannot-run"})),
        ([], False, (0, {"hub-cache-used"})),
    ],
)
def test_part_of_a_model_is_never_judged(hub, snapshot, removed, has_listing, expected):
    for name in removed:
        (snapshot / name).unlink()
    if not has_listing:
        shutil.rmtree(snapshot.parent.parent / "trees")
    hub.trouble = lambda request: 503
    code, report = hub.run("validate", REPO)
    assert (code, rules_in(report)) == expected


@pytest.mark.parametrize("status", [401, 403, 404])
def test_refusal_is_no_outage(hub, snapshot, status):
    hub.trouble = lambda request: status
    code, report = hub.run("validate", REPO)
    asked = [path for _, path in hub.requests if REPO in path]
    assert (code, rules_in(report), len(asked)) == (2, {"cannot-run"}, 1)
