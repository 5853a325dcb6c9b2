"""A job's tensors go where they were planned, or the write stops."""

import numpy as np
import pytest
from support import load

from gptqkit.converter.shards import lay_out
from gptqkit.formats import workers
from gptqkit.formats.dtypes import INT32, UINT8
from gptqkit.formats.layouts.base import Encoding, Job


def job_of(outline, blocks):
    return Job(outline, lambda: iter(blocks), holds=tuple(outline))


def write(jobs, folder):
    (shard,) = lay_out(Encoding(jobs, {}, []), max_shard_bytes=1000).shards
    shard.create(folder)
    for portion in reversed(list(shard.portions())):
        shard.write(portion, folder)


@pytest.mark.parametrize("jobs_in_a_portion", [1, 2, 256])
def test_blocks_reach_their_tensors_in_any_order_of_parts_and_portions(tmp_path, monkeypatch, jobs_in_a_portion):
    monkeypatch.setattr(workers, "_BATCH_ITEMS", jobs_in_a_portion)
    expected = {}
    jobs = []
    for number in range(3):
        odd, even = f"{number}.odd", f"{number}.even"
        expected[odd] = np.full(3, number, UINT8)
        expected[even] = np.arange(8, dtype=INT32) + number
        blocks = [(even, expected[even][:5]), (odd, expected[odd]), (even, expected[even][5:])]
        jobs.append(job_of({odd: (UINT8, (3,)), even: (INT32, (8,))}, blocks))
    write(jobs, tmp_path)
    np.testing.assert_equal(load(tmp_path), expected)


@pytest.mark.parametrize("block", [np.zeros(3, INT32), np.zeros(5, INT32), np.zeros(4, np.float32)])
def test_tensor_of_another_size_or_type_is_not_stored(tmp_path, block):
    with pytest.raises(ValueError, match="planned"):
        write([job_of({"a": (INT32, (4,))}, [("a", block)])], tmp_path)
