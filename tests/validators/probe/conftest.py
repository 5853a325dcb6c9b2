import pytest
import torch
from probe_support import fresh_model, loaded_whole, quantized, save_dense, train, train_tokenizer
from support import copy_of


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The test workers already fill the cores."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer()


@pytest.fixture(scope="session")
def base(tokenizer, tmp_path_factory):
    """A dense model that has been trained."""
    model = train(fresh_model("llama", initializer_range=0.01), tokenizer)
    return save_dense(model, tokenizer, tmp_path_factory.mktemp("probe") / "base")


@pytest.fixture(scope="session")
def sound(base):
    return quantized(base, base.with_name("sound"))


@pytest.fixture(scope="session")
def whole(sound):
    return loaded_whole(sound, sound.with_name("whole"))


@pytest.fixture
def patient(sound, tmp_path):
    """A copy to damage."""
    return copy_of(sound, tmp_path / "patient")
