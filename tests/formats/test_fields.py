"""Operations on packed words, against plain NumPy."""

import numpy as np
import pytest
from support import pack

from gptqkit.formats import fields


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gathered_fields_match_plain_indexing(bits):
    random = np.random.default_rng(bits)
    codes, origin = random.integers(0, 1 << bits, (96, 37)), random.integers(-1, 96, 160)
    expected = pack(np.where(origin[:, None] < 0, 0, codes[origin]), bits)
    assert fields.gather_fields(pack(codes, bits).view(np.uint32), origin, bits).tobytes() == expected.tobytes()


def test_tiled_transpose_matches_numpy():
    matrix = np.random.default_rng(0).integers(0, 1 << 32, (333, 517), np.uint32)
    np.testing.assert_array_equal(fields.transposed(matrix), matrix.T)
