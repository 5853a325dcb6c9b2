"""The proof's dequantizer and rounding, against NumPy, ml_dtypes and the tests' own packer."""

import numpy as np
import pytest
import support

from gptqkit.formats.dtypes import BFLOAT16, FLOAT16
from gptqkit.formats.layer import Layer
from gptqkit.formats.unpacking import columns_as_rows
from gptqkit.validators.proof.floats import nearest, numbers_of, rounding_error
from gptqkit.validators.proof.weights import ExactWeights, select_inputs, select_outputs

EVERY_PATTERN = np.arange(1 << 16, dtype=np.uint16)
half_floats = pytest.mark.parametrize(("dtype", "reference"), [(FLOAT16, FLOAT16), (BFLOAT16, support.BFLOAT16)])


def hard_numbers(reference):
    """Every finite float of the type, every tie between two, and the float32 on either side of each."""
    with np.errstate(invalid="ignore"):
        values = EVERY_PATTERN.view(reference).astype(np.float64)
    values = np.sort(values[np.isfinite(values)])
    centres = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    return np.concatenate([centres, np.nextafter(centres, np.inf), np.nextafter(centres, -np.inf)])


@half_floats
def test_every_pattern_has_its_value(dtype, reference):
    expected = EVERY_PATTERN.view(reference).astype(np.float32)
    np.testing.assert_array_equal(numbers_of(EVERY_PATTERN.view(dtype)), expected)


@half_floats
def test_nearest_is_what_the_reference_rounds_to(dtype, reference):
    extremes = np.array([65519.996, 65520, 3.3961773e38, 3.3961775e38, np.inf, -np.inf], np.float32)
    exact = np.concatenate([hard_numbers(reference), extremes])
    with np.errstate(over="ignore"):
        expected = exact.astype(reference).view(np.uint16)
    assert np.array_equal(nearest(exact, dtype).view(np.uint16), expected)
    assert np.array_equal(nearest(exact.astype(np.float64), dtype).view(np.uint16), expected)
    assert np.isnan(numbers_of(nearest(np.array([np.nan], np.float32), dtype)))


@half_floats
def test_only_the_nearest_float_passes_for_a_rounding(dtype, reference):
    exact = hard_numbers(reference)
    stored = exact.astype(reference)
    assert rounding_error(exact, stored.view(dtype)) == np.abs(stored.astype(np.float32) - exact).max()
    patterns = stored.view(np.uint16)
    for position in range(0, len(exact), 97):
        one = slice(position, position + 1)
        assert rounding_error(exact[one], (patterns[one] + 1).view(dtype)) is None
        assert rounding_error(exact[one], (patterns[one] - 1).view(dtype)) is None


def test_overflow_does_not_pass_for_a_rounding():
    assert rounding_error(np.array([1e6], np.float32), np.array([np.inf], np.float16)) is None
    assert rounding_error(np.array([1e60]), np.array([np.inf], np.float32)) is None


@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_windows_and_selections_of_a_layer(bits, sym):
    random = np.random.default_rng(bits)
    parts = support.quantize(random.standard_normal((128, 64)), bits, 32, sym, random.permutation(128), v2=True)
    expected = support.dequantize({f"m.{part}": values for part, values in parts.items()}, "m", v2=True)
    zeros = None if sym else support.unpack(parts["qzeros"].T.copy(), bits).T.astype(np.int16)
    layer = Layer(bits, parts["qweight"].view(np.uint32), parts["scales"], zeros, parts["g_idx"])

    for top in range(40):
        window = ExactWeights(layer).window(slice(top, top + 100), slice(top, 200))
        assert np.array_equal(window, expected[top : top + 100, top:])
    inputs = random.permutation(128)[:101]
    outputs = random.permutation(64)[:37]
    assert np.array_equal(ExactWeights(select_inputs(layer, inputs)).window(), expected[inputs])
    assert np.array_equal(ExactWeights(select_outputs(layer, outputs)).window(), expected[:, outputs])


@pytest.mark.parametrize("shape", [(3, 5), (264, 301), (301, 264)])
def test_columns_as_rows(shape):
    matrix = np.random.default_rng(0).integers(0, 1 << 30, shape, np.int32)
    assert np.array_equal(columns_as_rows(matrix), matrix.T)
