"""Blocks reach their offsets in whatever order they come, and small neighbours share a write."""

import os

import numpy as np
import pytest

from gptqkit.formats.containers.offset_writer import OffsetWriter

MEGABYTE = 1 << 20


@pytest.fixture
def writes(monkeypatch):
    """The size of each write, in order."""
    sizes = []
    real = os.pwrite

    def pwrite(descriptor, data, offset):
        sizes.append(len(data))
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    return sizes


@pytest.mark.parametrize("seed", range(4))
def test_shuffled_blocks_of_any_size_make_up_their_files(tmp_path, seed):
    random = np.random.default_rng(seed)
    contents = {}
    blocks = []
    for file in ("a", "b"):
        sizes = random.choice([0, 1, 1000, MEGABYTE - 1, MEGABYTE], 24).tolist()
        contents[file] = random.integers(1, 256, sum(sizes), np.uint8)
        (tmp_path / file).write_bytes(bytes(sum(sizes)))
        offset = 0
        for size in sizes:
            blocks.append((file, offset, contents[file][offset : offset + size]))
            offset += size

    with OffsetWriter(tmp_path) as writer:
        for number in random.permutation(len(blocks)):
            writer.put(*blocks[number])

    for file, content in contents.items():
        assert (tmp_path / file).read_bytes() == content.tobytes()


def test_small_neighbours_share_a_write_though_other_blocks_come_between(tmp_path, writes):
    for file in ("codes", "scales", "zeros"):
        (tmp_path / file).touch()

    with OffsetWriter(tmp_path) as writer:
        for strip in range(3):
            writer.put("codes", strip * MEGABYTE, np.ones(MEGABYTE, np.uint8))
            writer.put("scales", strip * 2, np.array([strip, strip], np.uint8))
            writer.put("zeros", strip, np.array([7 + strip], np.uint8))

    assert sorted(writes) == [3, 6, MEGABYTE, MEGABYTE, MEGABYTE]
    assert list((tmp_path / "scales").read_bytes()) == [0, 0, 1, 1, 2, 2]
    assert list((tmp_path / "zeros").read_bytes()) == [7, 8, 9]


def test_small_blocks_do_not_pile_up_in_memory(tmp_path, writes):
    (tmp_path / "file").touch()
    with OffsetWriter(tmp_path) as writer:
        for number in range(32):
            writer.put("file", number * MEGABYTE, np.ones(MEGABYTE // 2, np.uint8))
        assert sum(writes) >= 12 * MEGABYTE
