"""Which of a folder's files are taken for the model's weights."""

import json

import pytest

from gptqkit.formats.containers.file_choice import choose_files
from gptqkit.formats.containers.rules import FILE_STRAY, INDEX_STALE, SHARD_MISSING
from gptqkit.formats.sources.folder import open_folder

SINGLE = "model.safetensors"
FIRST = "model-00001-of-00002.safetensors"
SECOND = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def choice_among(folder, names, indexed=None, base_name=None):
    """The choice in a folder of these files, with an index of the files `indexed` if those are given."""
    for name in names:
        (folder / name).touch()
    if indexed is not None:
        weight_map = {f"tensor of {name}": name for name in indexed}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return choose_files(open_folder(folder), base_name)


def places(choice):
    return [(fault.rule, fault.file) for fault in choice.faults]


@pytest.mark.parametrize(
    ("names", "indexed", "chosen", "faults"),
    [
        ([SINGLE, "pytorch_model.bin"], None, [SINGLE], []),
        (["pytorch_model.bin", "training_args.bin"], None, ["pytorch_model.bin"], []),
        ([SINGLE, "consolidated.safetensors"], None, [SINGLE], [(FILE_STRAY, "consolidated.safetensors")]),
        ([FIRST], None, [FIRST], [(SHARD_MISSING, SECOND)]),
        ([FIRST], [FIRST], [FIRST], []),
        ([FIRST, SECOND], [FIRST], [FIRST, SECOND], []),
        ([FIRST, SECOND, SINGLE], [FIRST, SECOND], [FIRST, SECOND, SINGLE], []),
        ([SINGLE], [FIRST, SECOND], [SINGLE], [(INDEX_STALE, INDEX)]),
        ([], [FIRST], [], [(SHARD_MISSING, FIRST)]),
    ],
)
def test_choice(tmp_path, names, indexed, chosen, faults):
    choice = choice_among(tmp_path, names, indexed)
    assert (choice.names, places(choice)) == (chosen, faults)
    assert choice.complete == all(rule is not SHARD_MISSING for rule, _ in faults)


def test_config_names_the_file(tmp_path):
    choice = choice_among(tmp_path, ["4bit.safetensors", "8bit.safetensors"], base_name="4bit")
    assert (choice.names, places(choice)) == (["4bit.safetensors"], [(FILE_STRAY, "8bit.safetensors")])


def test_named_shard_brings_its_series_and_nothing_else(tmp_path):
    for name in (FIRST, SECOND, SINGLE, "config.json"):
        (tmp_path / name).touch()
    choice = choose_files(open_folder(tmp_path / FIRST), None)
    assert (choice.names, choice.faults) == ([FIRST, SECOND], [])
