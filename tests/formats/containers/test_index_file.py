"""An index is compared with the tensors that the shards hold."""

import json

import pytest

from gptqkit.formats.containers.index_file import compare_with_index, read_index
from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.sources.folder import HeldFile
from gptqkit.formats.tensor import StoredTensor

TENSORS = {name: StoredTensor(FLOAT16, (), HeldFile(file, b""), 0) for name, file in (("a", "one"), ("b", "two"))}


def index_of(weight_map):
    return read_index(HeldFile("index.json", json.dumps({"weight_map": weight_map}).encode()))


@pytest.mark.parametrize(
    ("weight_map", "expected"),
    [
        ({"a": "one", "b": "two"}, {}),
        ({"a": "one", "b": "./two"}, {}),
        ({"a": "one", "b": "one"}, {"b": "tensor moved"}),
        ({"a": "one"}, {"b": "tensor omitted"}),
        ({"a": "one", "b": "two", "c": "two"}, {"c": "tensor lost"}),
        ({"a": "one", "c": "two"}, {"c": "tensor lost", "b": "tensor omitted"}),
    ],
)
def test_each_wrong_line_is_named(weight_map, expected):
    assert {fault.tensor: fault.cause for fault in compare_with_index(index_of(weight_map), TENSORS)} == expected


@pytest.mark.parametrize("shard", [None, 1, ["one"], {}])
def test_shard_that_is_no_name_makes_the_index_useless(shard):
    with pytest.raises(CheckpointError) as raised:
        index_of({"a": "one", "b": shard})
    assert raised.value.faults[0].cause == "no weight_map"
