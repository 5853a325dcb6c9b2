"""Each failure of the Hub is told apart from the others."""

import socket

import pytest
from mock_hub import rules_in, running_hub
from support import make_checkpoint


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "cache") as server:
        yield server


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
def test_hub_failure_is_explained(hub, tmp_path, arguments, env, words):
    hub.publish("org/model", make_checkpoint(tmp_path / "model"))
    code, report = hub.run("validate", *arguments, **env)
    assert (code, rules_in(report)) == (2, {"cannot-run"})
    assert words in report["findings"][0]["message"]


def test_unreachable_hub_is_explained(hub):
    # A port of our own that is bound, but does not listen, refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        _, port = closed.getsockname()
        code, report = hub.run("validate", "org/model", HF_ENDPOINT=f"http://127.0.0.1:{port}")
    assert (code, rules_in(report)) == (2, {"cannot-run"})
    assert "cannot be reached" in report["findings"][0]["message"]
