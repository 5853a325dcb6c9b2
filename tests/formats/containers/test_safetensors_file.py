"""Safetensors, with the safetensors library as the judge of what is sound."""

import json

import numpy as np
import pytest
import safetensors
from support import load

from gptqkit.formats.containers.offset_writer import OffsetWriter
from gptqkit.formats.containers.rules import SHARD_CORRUPT
from gptqkit.formats.containers.safetensors_file import plan_safetensors, read_header
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.sources.folder import LocalFile


def entry(begin, end, shape=(2,)):
    return {"dtype": "F16", "shape": shape, "data_offsets": [begin, end]}


def file_of(header, data_bytes):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


@pytest.mark.parametrize(
    ("content", "cause", "tensor"),
    [
        (file_of({"a": entry(0, 4), "b": entry(2, 6)}, 6), "overlap", "b"),
        (file_of({"a": entry(0, 4), "b": entry(6, 10)}, 10), "gap", "b"),
        (file_of({"a": entry(0, 4), "b": entry(4, 8)}, 3), "truncated", "a"),
        (file_of({"a": entry(0, 4)}, 5), "trailing bytes", None),
        (file_of({"a": entry(0, 6)}, 6), "size against shape", "a"),
        (file_of({"a": entry(0, 4, shape=[-2])}, 4), "invalid entry", "a"),
        (file_of({"__metadata__": {"format": 1}}, 0), "invalid metadata", None),
        (file_of([], 0), "header not JSON", None),
        (file_of({"a": entry(0, 4)}, 4)[:20], "header truncated", None),
        (b"GGUF" + b"\x03" * 60, "a GGUF file", None),
        (b"\xff" * 64, "no header", None),
    ],
)
def test_damage_that_the_library_refuses_is_named(tmp_path, content, cause, tensor):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(content)
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    with pytest.raises(CheckpointError) as raised:
        read_header(LocalFile(path, path.name))
    (fault,) = raised.value.faults
    assert (fault.rule, fault.cause, fault.tensor) == (SHARD_CORRUPT, cause, tensor)


def test_planned_file_is_aligned_and_the_library_reads_it(tmp_path):
    tensors = {
        "odd": np.arange(3, dtype=np.uint8),
        "small": np.arange(6, dtype=np.float16).reshape(2, 3),
        "large": np.arange(1 << 19, dtype=np.int32),
        "empty": np.zeros((0, 4), np.float32),
    }
    forms = {name: (values.dtype, values.shape) for name, values in tensors.items()}
    plan = plan_safetensors("model.safetensors", forms.items())
    plan.create(tmp_path)
    with OffsetWriter(tmp_path) as writer:
        for file, offset, values in zip(plan.files, plan.offsets, tensors.values(), strict=True):
            writer.put(file, offset, values)

    read_back = load(tmp_path)
    assert read_back.keys() == tensors.keys()
    for (name, values), offset in zip(tensors.items(), plan.offsets, strict=True):
        np.testing.assert_array_equal(read_back[name], values, strict=True)
        assert offset % values.itemsize == 0
