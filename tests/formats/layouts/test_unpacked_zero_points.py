"""compressed-tensors' zero points, stored one by one like the scales."""

import numpy as np
import pytest
from support import DOWN, copy_of, edit_tensors, faults_of, load, make_checkpoint

import gptqkit

ZEROS = f"{DOWN}.weight_zero_point"


@pytest.fixture
def packed(tmp_path):
    source = make_checkpoint(tmp_path / "gptq", sym=False)
    assert gptqkit.convert(source, tmp_path / "packed", to="compressed-tensors").ok
    (tmp_path / "packed" / "gptqkit.json").unlink()
    return tmp_path / "packed"


def unpacked(packed, dtype):
    """A copy with every zero point as the signed number that it stands for."""
    folder = copy_of(packed, packed.with_name("unpacked"))
    with edit_tensors(folder) as tensors:
        for name in [name for name in tensors if name.endswith("weight_zero_point")]:
            fields = np.stack([tensors[name] >> shift & 15 for shift in range(0, 32, 4)], axis=1)
            tensors[name] = (fields.reshape(-1, fields.shape[-1]) - 8).astype(dtype)
    return folder


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1"])
def test_they_are_named_and_converted_back(tmp_path, packed, dtype):
    source = unpacked(packed, dtype)
    assert ("packing-mismatch", "unpacked zero points") in {
        (fault.rule.name, fault.cause) for fault in faults_of(source)
    }
    assert gptqkit.validate(source, engine="vllm").checkpoints[0].verdicts[0].status == "refused"
    assert gptqkit.convert(source, tmp_path / "out", engine="vllm").ok
    assert np.array_equal(load(tmp_path / "out")[ZEROS], load(packed)[ZEROS])
    assert gptqkit.validate(tmp_path / "out").ok


@pytest.mark.parametrize("value", [0.5, 8, -9, np.nan])
def test_a_value_that_is_no_code_is_refused(tmp_path, packed, value):
    source = unpacked(packed, "f2")
    with edit_tensors(source) as tensors:
        tensors[ZEROS][3, 1] = value
    assert ("packing-mismatch", "zero point is no code") in {
        (fault.rule.name, fault.cause) for fault in faults_of(source)
    }
    assert not gptqkit.convert(source, tmp_path / "out", engine="vllm").ok


def test_packed_words_that_were_cast_are_refused(packed):
    with edit_tensors(packed) as tensors:
        tensors[ZEROS] = tensors[ZEROS].astype("f4")
    assert ("packing-mismatch", "not integers") in {(fault.rule.name, fault.cause) for fault in faults_of(packed)}
