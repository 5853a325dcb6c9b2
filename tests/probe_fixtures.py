"""Fixtures that the probe's tests share with the tests of its wording."""

import threading
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from probe_server import MockServer
from probe_support import fresh_model, loaded_whole, quantized, save_dense, train, train_tokenizer
from support import copy_of

from gptqkit.validators.probe import endpoint

__all__ = ["base", "one_thread", "patient", "server", "sound", "tokenizer", "waits", "whole"]


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The test workers already fill the cores."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer()


@cache
def _trained_model():
    """Cached, since pytest sets a fixture up anew for each file that imports it."""
    return train(fresh_model("llama", initializer_range=0.01), train_tokenizer())


@pytest.fixture(scope="session")
def base(tokenizer, tmp_path_factory):
    """A dense model that has been trained."""
    return save_dense(_trained_model(), tokenizer, tmp_path_factory.mktemp("probe") / "base")


@pytest.fixture(scope="session")
def sound(base):
    """The base, quantized."""
    return quantized(base, base.with_name("sound"))


@pytest.fixture(scope="session")
def whole(sound):
    """The quantized model as transformers runs it."""
    return loaded_whole(sound, sound.with_name("whole"))


@pytest.fixture
def patient(sound, tmp_path):
    """A copy to damage."""
    return copy_of(sound, tmp_path / "patient")


@contextmanager
def serving(model, tokenizer):
    """A MockServer that answers until the context is left."""
    with MockServer(model, tokenizer) as mock:
        threading.Thread(target=mock.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield mock
        finally:
            mock.closing.set()
            mock.shutdown()


@pytest.fixture
def server(whole, tokenizer, monkeypatch):
    """A healthy server of the sound checkpoint."""
    monkeypatch.delenv("GPTQKIT_API_KEY", raising=False)
    with serving(whole, tokenizer) as mock:
        yield mock


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept between attempts."""
    seconds = []
    monkeypatch.setattr(endpoint, "sleep", seconds.append)
    return seconds
