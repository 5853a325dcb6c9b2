"""The emulation of the exllama kernel, against the engine's own outputs and against the formulas."""

import numpy as np
import pytest
from support import load, pack, unpack

from gptqkit.formats.layer import Layer, Spec
from gptqkit.validators.probe.exllama_arithmetic import emulate, lane_bounds


def assert_same_bits(ours, theirs):
    assert (np.isnan(ours) == np.isnan(theirs)).all()
    assert (ours.view(np.uint16) == theirs.view(np.uint16))[~np.isnan(theirs)].all()


@pytest.mark.parametrize("name", ["overflow_inf", "overflow_nan"])
@pytest.mark.parametrize("variant", ["", "_rescaled"])
def test_matches_the_engines_output_bit_for_bit(name, variant, shared):
    vector = load(shared / "vectors" / f"{name}.safetensors")
    zeros = unpack(np.ascontiguousarray(vector["in.qzeros"].T), 4).T.astype(np.int16) + 1
    layer = Layer(4, vector["in.qweight"].view(np.uint32), vector[f"in.scales{variant}"], zeros, vector["in.g_idx"])
    outputs, peaks = emulate(layer, vector[f"in.x{variant}"][:50])
    assert_same_bits(outputs, vector[f"out.y_m50{variant}"])
    assert np.isfinite(outputs).all() == (peaks.max() < 65504) == bool(variant)


def by_the_formulas(steps, scales, inputs, bits, exllamav2):
    """`steps` and `scales` are [K, N], sorted by group."""

    def half(values):
        return values.astype(np.float16).astype(np.float64)

    def single(values):
        return values.astype(np.float32).astype(np.float64)

    run = {2: 16, 3: 32, 4: 8}[bits]
    result = np.zeros((len(inputs), steps.shape[1]))
    for block in range(0, len(steps), 128):
        first = second = np.zeros_like(result)
        for start in range(block, min(block + 128, len(steps)), run):
            lanes = [np.zeros_like(result)] * 2
            for row in range(start, start + run):
                lanes[row % 2] = half(inputs[:, row, None] * steps[row] + lanes[row % 2])
            (even, odd) = lanes
            scale = scales[start]
            if exllamav2:
                first = half(even * scale + first)
                second = half(odd * scale + second)
            else:
                rounding = single if bits == 4 else half
                first = rounding(rounding(even + odd) * scale + first)
        result = half(result + half(first + second))
    return result.astype(np.float16)


@pytest.mark.parametrize(("bits", "exllamav2"), [(2, False), (3, False), (4, False), (4, True)])
@pytest.mark.parametrize("act_order", [False, True])
def test_follows_the_formulas_and_stays_under_the_cheap_bound(bits, exllamav2, act_order):
    random = np.random.default_rng(bits)
    g_idx = np.arange(320, dtype=np.int32) // 64
    g_idx = random.permutation(g_idx) if act_order else g_idx
    codes = random.integers(1 << bits, size=(320, 32))
    zeros = random.integers(1 << bits, size=(5, 32), dtype=np.int16)
    scales = random.uniform(0.001, 0.02, (5, 32)).astype(np.float16)
    order = np.argsort(g_idx, kind="stable")
    sizes = np.array([[1e-6], [1e-3], [1], [100], [8000]])
    inputs = (random.standard_normal((5, 320)) * sizes).astype(np.float16).astype(np.float64)
    layer = Layer(bits, pack(codes, bits).view(np.uint32), scales, zeros, g_idx)
    with np.errstate(all="ignore"):
        steps = (codes - zeros[g_idx])[order]
        expected = by_the_formulas(steps, scales[g_idx][order], inputs[:, order], bits, exllamav2)
    assert np.isfinite(expected[:4]).all()
    assert not np.isfinite(expected[4]).all()
    assert_same_bits(emulate(layer, inputs, exllamav2).outputs, expected)
    bounds = lane_bounds(Spec(bits, 320, 32, 64, scales.dtype, symmetric=False), inputs, order)
    for token, bound in zip(inputs, bounds, strict=True):
        assert bound / 6 < emulate(layer, token[None], exllamav2).group_peaks.max() <= bound
