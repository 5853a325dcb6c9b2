"""The quick reader of usual headers agrees with the full one, on sound headers and on damaged ones."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import save

from gptqkit.formats.containers import safetensors_file, usual_header
from gptqkit.formats.containers.usual_header import read_usual_header
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.sources.folder import HeldFile
from gptqkit.formats.tensor import read_together

TENSORS = {"a": np.arange(6, dtype=np.int32).reshape(2, 3), "b": np.array(7, np.int32), "c": np.ones(2, np.float16)}
SAVED = save(TENSORS, {"format": "pt"})
DATA_START = 8 + int.from_bytes(SAVED[:8], "little")
HEADER = json.loads(SAVED[8:DATA_START])
SPELLINGS = {
    "the library's": SAVED[8:DATA_START].decode(),
    "with spaces": json.dumps(HEADER),
    "metadata last": json.dumps(dict(sorted(HEADER.items(), key=lambda item: item[0] == "__metadata__"))),
    "no metadata": json.dumps({name: HEADER[name] for name in TENSORS}),
}
_DAMAGE = ("", "", *'{}[],:" \\0124abc', "__metadata__", '"__metadata__":{},', "-", ".0", "\n")


@pytest.fixture(autouse=True, params=[1, 1 << 16], ids=["an entry at a time", "in one piece"])
def _piece_size(request, monkeypatch):
    monkeypatch.setattr(usual_header, "_PIECE_CHARACTERS", request.param)


def _file(header):
    text = header.encode()
    return HeldFile("model.safetensors", len(text).to_bytes(8, "little") + text + SAVED[DATA_START:])


def _outcome(header):
    try:
        tensors, metadata = safetensors_file.read_header(_file(header))
    except CheckpointError as error:
        return error.faults
    return [(name, tensor.dtype, tensor.shape, tensor.offset) for name, tensor in tensors.items()], metadata


@pytest.mark.parametrize("header", SPELLINGS.values(), ids=SPELLINGS)
def test_usual_spellings_give_the_saved_values(header):
    values = read_together(read_usual_header(header, _file(header), 8 + len(header)).tensors)
    assert values.keys() == TENSORS.keys()
    for name, saved in TENSORS.items():
        np.testing.assert_array_equal(values[name], saved, strict=True)


@pytest.mark.parametrize("header", SPELLINGS.values(), ids=SPELLINGS)
def test_damaged_headers_are_read_or_refused_as_without_it(header, monkeypatch):
    rng = random.Random(0)
    damaged = [header.replace('"b"', '"a"'), header.replace('"b"', '"__metadata__"'), header.replace("pt", "p}t")]
    damaged += [header.replace(text, f"{text[:-1]}]}}{text[-1]}") for text in ('"b"', '"pt"')]  # as an entry ends
    for _ in range(4000):
        start = rng.randrange(len(header))
        damaged.append(header[:start] + rng.choice(_DAMAGE) + header[start + rng.randrange(3) :])
    with_it = list(map(_outcome, damaged))
    monkeypatch.setattr(safetensors_file, "read_usual_header", lambda *arguments: None)
    assert with_it == list(map(_outcome, damaged))
