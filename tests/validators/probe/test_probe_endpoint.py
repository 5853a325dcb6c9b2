"""The HTTP client's guards, against mocks on loopback."""

import gzip
import itertools
import json
import os

import pytest
from probe_fixtures import serving
from probe_server import Reply
from probe_support import command

from gptqkit import CannotRunError, probe
from gptqkit.validators.probe import endpoint
from gptqkit.validators.probe.endpoint import KEY_VARIABLE, Endpoint

KEY = "made-up-key-4711"


def list_models(server, timeout=10):
    return Endpoint.parse(server.url, None, timeout).request("models")


@pytest.fixture
def bystander():
    """A second server, which the user never names."""
    with serving(None, None) as mock:
        yield mock


@pytest.fixture
def proxy(bystander, monkeypatch):
    """The bystander, as the environment's only proxy."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", bystander.url.removesuffix("/v1"))
    return bystander


@pytest.fixture
def remote_server(server, monkeypatch):
    """The server, which the client takes for one on another machine."""
    monkeypatch.setattr(endpoint, "_LOOPBACK_HOSTS", ())
    return server


@pytest.mark.parametrize("listing", [Reply(body={"data": [{"id": "a"}, {"id": "b"}]}), Reply(404)])
def test_the_model_must_be_named_unless_just_one_is_listed(listing, sound, server):
    server.listing = listing
    with pytest.raises(CannotRunError, match="--served-model"):
        probe(sound, endpoint=server.url, length=8)
    assert probe(sound, endpoint=server.url.removesuffix("/v1"), length=8, served_model="b").ok
    assert server.requests[-1].path == "/v1/completions"
    assert server.requests[-1].body["model"] == "b"


def test_a_busy_server_is_asked_again(sound, server, waits):
    replies = [Reply(429, headers={"Retry-After": "7"}), Reply(429, headers={"Retry-After": "86400"}), Reply(503)]
    server.intercept = lambda body: replies.pop(0) if replies else None
    assert probe(sound, endpoint=server.url, length=8).ok
    assert waits == [7, 30, 4]


def test_a_server_that_stays_busy_is_given_up(server, waits):
    server.listing = Reply(429)
    with pytest.raises(CannotRunError, match="429"):
        list_models(server)
    assert len(server.requests) == 4
    assert waits == [1, 2, 4]


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_not_followed(status, server, bystander):
    server.listing = Reply(status, headers={"Location": f"{bystander.url}/models"})
    with pytest.raises(CannotRunError, match=rf"\b{status}\b"):
        list_models(server)
    assert not bystander.requests


def test_a_reply_may_be_only_so_large(server, monkeypatch):
    monkeypatch.setattr(endpoint, "_LARGEST_REPLY", 1000)
    server.listing = Reply(body={"padding": "a" * 900})
    assert list_models(server) == server.listing.body
    server.listing = Reply(body={"padding": "a" * 1000})
    with pytest.raises(CannotRunError):
        list_models(server)


def test_a_compressed_reply_is_not_unpacked(server):
    server.listing = Reply(body=gzip.compress(b'{"data": []}'), headers={"Content-Encoding": "gzip"})
    with pytest.raises(CannotRunError):
        list_models(server)


def test_a_silent_server_times_out(sound, server):
    server.intercept = lambda body: server.closing.wait() and Reply()
    with pytest.raises(CannotRunError, match="--timeout"):
        probe(sound, endpoint=server.url, length=8, timeout=0.2)


def test_the_timeout_covers_a_reply_that_keeps_coming(server, monkeypatch):
    clock = itertools.count(step=6)
    monkeypatch.setattr(endpoint, "monotonic", lambda: next(clock))
    server.listing = Reply(body={"padding": "a" * 100_000})  # more than one read takes
    with pytest.raises(CannotRunError, match="--timeout"):
        list_models(server, timeout=10)


def test_a_server_on_this_machine_is_reached_without_the_proxy(server, proxy):
    list_models(server)
    assert server.requests
    assert not proxy.requests


def test_another_machine_is_reached_through_the_proxy(remote_server, proxy):
    list_models(remote_server)
    assert [request.path for request in proxy.requests] == [f"{remote_server.url}/models"]
    assert not remote_server.requests


def test_no_proxy_is_obeyed(remote_server, proxy, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    list_models(remote_server)
    assert remote_server.requests
    assert not proxy.requests


def test_a_proxy_that_cannot_be_used_is_refused_and_not_repeated(remote_server, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", f"ftp://me:{KEY}@127.0.0.1:{proxy.server_port}")
    with pytest.raises(CannotRunError, match="HTTP_PROXY") as refusal:
        list_models(remote_server)
    assert KEY not in str(refusal.value)
    assert not remote_server.requests


@pytest.mark.parametrize(("status", "exit_code"), [(None, 0), (400, 2), (401, 2), (404, 2)])
def test_the_key_is_sent_and_never_printed(status, exit_code, sound, server, monkeypatch, capsys):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    if status:
        server.intercept = lambda body: Reply(status, f"{KEY} is wrong")
    result = command(capsys, "probe", sound, "--endpoint", server.url, "--length", 8, "--format", "json", "--debug")
    assert result.exit_code == exit_code
    assert json.loads(result.stdout)["ok"] == (exit_code == 0)
    assert {request.authorization for request in server.requests} == {f"Bearer {KEY}"}
    assert KEY not in result.stdout + result.stderr


def test_another_services_key_is_not_sent(sound, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    probe(sound, endpoint=server.url, length=8)
    assert {request.authorization for request in server.requests} == {None}


@pytest.mark.parametrize("form", ["{host}", "ftp://{host}", "http://me:{key}@{host}", "http://{host}/v1?key={key}"])
def test_a_bad_address_is_refused_and_not_repeated(form, sound, server):
    with pytest.raises(CannotRunError, match="--endpoint") as refusal:
        probe(sound, endpoint=form.format(host=f"127.0.0.1:{server.server_port}", key=KEY))
    assert KEY not in str(refusal.value)
    assert not server.requests
