"""Operations on packed words, against plain NumPy."""

import numpy as np
import pytest
from support import pack

from gptqkit.formats import fields, gathering, unpacking


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gathered_fields_match_plain_indexing(bits):
    random = np.random.default_rng(bits)
    codes, origin = random.integers(0, 1 << bits, (96, 37)), random.integers(-1, 96, 160)
    expected = pack(np.where(origin[:, None] < 0, 0, codes[origin]), bits)
    assert fields.gather_fields(pack(codes, bits).view(np.uint32), origin, bits).tobytes() == expected.tobytes()


def test_tiled_transpose_matches_numpy():
    matrix = np.random.default_rng(0).integers(0, 1 << 32, (333, 517), np.uint32)
    np.testing.assert_array_equal(fields.transposed(matrix), matrix.T)


@pytest.mark.parametrize(("bits", "outputs"), [(4, 40), (4, 1 << 14), (4, 37), (3, 40)])
def test_inputs_picked_in_turn_match_plain_indexing(bits, outputs):
    random = np.random.default_rng(0)
    codes = random.integers(0, 1 << bits, (96, outputs))
    picks = np.split(random.permutation(96), [32])
    gathered = gathering.gather_inputs(pack(codes, bits).view(np.uint32), picks, bits)
    assert [words.tobytes() for words in gathered] == [pack(codes[pick], bits).tobytes() for pick in picks]


@pytest.mark.parametrize("outputs", [40, 1 << 14])
def test_inputs_selected_from_nibble_rows_match_plain_indexing(outputs):
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (96, outputs))
    index = random.permutation(96)[:24]
    rows = unpacking.NibbleRows(pack(codes, 4).view(np.uint32))
    assert rows.select(index).tobytes() == pack(codes[index], 4).tobytes()
    for impossible in (index[:5], index + 96, index - 96):
        with pytest.raises(ValueError):
            rows.select(impossible)
