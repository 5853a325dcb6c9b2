"""A tensor that is only copied may have any of safetensors' dtypes."""

import json
import math

import numpy as np
import pytest
import safetensors
from support import faults_of, make_checkpoint

import gptqkit

BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
BITS |= dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8)
BITS |= {"I16": 16, "U16": 16, "I32": 32, "U32": 32, "C64": 64, "F64": 64, "I64": 64, "U64": 64}
SHAPE = [4, 3]  # a row of the smallest types does not end on a byte


def entry(dtype, shape=SHAPE, seed=0):
    size = math.prod(shape) * BITS[dtype] // 8
    data = np.random.default_rng(seed).integers(0, 2 if dtype == "BOOL" else 64, size, np.uint8)
    return {"dtype": dtype, "shape": shape, "data": data.tobytes()}


def read_by_library(folder):
    return dict(safetensors.deserialize((folder / "model.safetensors").read_bytes()))


def checkpoint_with(folder, extras):
    tensors = read_by_library(make_checkpoint(folder)) | extras
    header = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + len(tensor["data"])]
        header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": offsets}
        data += tensor["data"]
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


@pytest.mark.parametrize("layout", ["gptq", "marlin", "dense"])
def test_each_is_copied_byte_for_byte(tmp_path, layout):
    extras = {f"extra.{dtype}": entry(dtype) for dtype in BITS} | {"extra.empty": entry("F4", [0, 3])}
    source = checkpoint_with(tmp_path / "source", extras)
    assert gptqkit.validate(source).ok
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok
    written = read_by_library(tmp_path / "out")
    assert {name: written[name] for name in extras} == extras
    assert gptqkit.verify(source, tmp_path / "out").ok


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (entry("F4"), entry("F4", seed=1)),
        (entry("F4"), entry("F4", [3, 4])),
        (entry("F6_E2M3"), entry("F6_E3M2")),
        (entry("F8_E4M3"), entry("F8_E4M3FNUZ")),
        (entry("F8_E5M2"), entry("U8")),
        (entry("C64"), entry("C64", seed=1)),
        (entry("U64"), entry("U64", seed=1)),
        (entry("BOOL"), entry("BOOL", seed=1)),
    ],
)
def test_other_bytes_another_shape_or_another_meaning_differ(tmp_path, left, right):
    first = checkpoint_with(tmp_path / "left", {"extra.table": left})
    second = checkpoint_with(tmp_path / "right", {"extra.table": right})
    assert not gptqkit.verify(first, second).ok


def test_elements_must_fill_whole_bytes(tmp_path):
    source = checkpoint_with(tmp_path / "source", {"extra.table": entry("F4", [3])})
    assert ("shard-corrupt", "size against shape") in {(fault.rule.name, fault.cause) for fault in faults_of(source)}
