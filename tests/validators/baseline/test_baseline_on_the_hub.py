"""A last release that is on the Hub, for `validate --baseline` and for `upload`."""

import damage as d
import pytest
from mock_hub import commit_of, rules_in, running_hub
from support import make_checkpoint

REPO = "org/model"
TEMPLATE = "chat_template.jinja"


@pytest.fixture
def hub(tmp_path):
    """A Hub whose REPO holds a release with a chat template and a licence."""
    old = make_checkpoint(tmp_path / "old")
    d.together(d.ready_to_publish, d.write(TEMPLATE, b"{{ messages }}"), d.write("LICENSE", b"Use it."))(old)
    with running_hub(tmp_path / "cache") as server:
        server.publish(REPO, old)
        yield server


@pytest.fixture
def new(tmp_path):
    """The next release, which has neither."""
    folder = make_checkpoint(tmp_path / "new", seed=1)
    d.ready_to_publish(folder)
    return folder


def losses(comparison):
    return {(change["aspect"], change["subject"]) for change in comparison["changes"] if change["effect"] == "loss"}


def test_revision_is_read_by_its_headers(hub, new):
    old_files = hub.repos[REPO]
    hub.publish(REPO, new)
    hub.pull_requests["v1"] = hub.pull_requests[commit_of(old_files)] = old_files
    code, report = hub.run("validate", new, "--baseline", f"{REPO}@v1", "--for", "vllm@0.35")
    comparison = report["checkpoints"][0]["baseline"]
    assert (code, losses(comparison)) == (0, {("chat template", "default"), ("files", "LICENSE")})
    assert (comparison["revision"], comparison["not_compared"]) == (commit_of(old_files), [])
    assert 0 < hub.weight_bytes_sent < len(old_files[d.FILE]) / 10


def test_revision_that_is_not_there_hides_no_result(hub, new):
    code, report = hub.run("validate", new, "--baseline", f"{REPO}@nowhere")
    assert (code, [result["ok"] for result in report["checkpoints"]]) == (2, [True, False])


def test_upload_says_what_stale_files_hold_before_any_is_deleted(hub, new):
    code, report = hub.run("upload", new, REPO)
    assert (code, hub.commits, report["stale"]) == (1, 0, [TEMPLATE])
    # The licence stays in the repository, so it is not lost.
    assert losses(report["baseline"]) == {("chat template", "default")}


@pytest.mark.parametrize(("flags", "code", "commits"), [([], 0, 1), (["--strict"], 1, 0)])
def test_loss_stops_only_a_strict_upload(hub, new, flags, code, commits):
    exit_code, report = hub.run("upload", new, REPO, "--delete-stale", *flags)
    assert (exit_code, hub.commits, "baseline-loss" in rules_in(report)) == (code, commits, True)


def test_upload_that_cannot_compare_commits_nothing_unless_told_to(hub, new):
    hub.trouble = lambda request: 503 if "/resolve/" in request.path else None
    code, report = hub.run("upload", new, REPO, "--delete-stale")
    assert (code, rules_in(report), hub.commits) == (2, {"cannot-run"}, 0)
    code, report = hub.run("upload", new, REPO, "--delete-stale", "--ignore", "baseline")
    assert (code, report["baseline"], hub.commits) == (0, None, 1)


def test_repository_without_a_model_is_no_baseline(hub, new):
    hub.repos[REPO] = {".gitattributes": b"", "README.md": b"Coming soon."}
    code, report = hub.run("upload", new, REPO, "--strict")
    assert (code, report["findings"], report["baseline"]) == (0, [], None)
