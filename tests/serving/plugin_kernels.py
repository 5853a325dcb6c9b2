"""The weights that each kernel would multiply by, from the arguments of a call that `plugin_stubs` recorded.

Written from the layouts' formulas, with none of gptqkit's codecs. test_plugin_vectors.py holds them to the engines.
"""

import numpy as np
from support import unpack

_EVENS_FIRST = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the field of a shuffled word that holds each input


def _along_rows(words, bits):
    return unpack(np.ascontiguousarray(words.T), bits).T


def _bytes_down(data, bits):
    return np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 1).reshape(-1, data.shape[1])


def _unshuffled(codes):
    return codes.reshape(-1, 8, codes.shape[1])[:, _EVENS_FIRST].reshape(codes.shape)


def _scaled(codes, zeros, scales):
    assert len(codes) % len(scales) == 0
    groups = np.arange(len(codes)) // (len(codes) // len(scales))
    steps = codes.astype(np.int64) - np.broadcast_to(zeros, scales.shape)[groups]
    return scales.astype(np.float32)[groups] * steps.astype(np.float32)


def marlin_single(values):
    """One row of scales, or a bias, in natural order."""
    n = np.arange(values.shape[-1])
    return values[..., n // 32 * 32 + n % 8 // 2 * 8 + n % 32 // 8 * 2 + n % 2]


def _marlin(codes, scales, zeros):
    """Read input k and output n from their place in a 16 x 64 tile. The letters are the digits of k and n."""
    bits = 2 * codes.shape[1] // scales.shape[1]
    k = np.arange(16 * len(codes))[:, None]
    n = np.arange(scales.shape[1])
    h, t, e = np.unravel_index(k % 16, (2, 4, 2))
    c = n // 64
    w, m, u = np.unravel_index(n % 64, (4, 2, 8))
    lane = 4 * u + t
    if bits == 4:
        word = 128 * c + 4 * lane + w
        field = 4 * e + 2 * m + h
    else:
        word = 256 * c + 8 * lane + 2 * w + m
        field = 2 * e + h
    values = codes.view(np.uint32)[k // 16, word] >> (bits * field) & (1 << bits) - 1
    scales = marlin_single(scales) if len(scales) == 1 else scales[:, 64 * c + 8 * u + n // 8 % 8]
    if zeros is None or not zeros.size:
        return _scaled(values, 1 << (bits - 1), scales)
    return _scaled(values, _along_rows(zeros, 4)[:, 64 * c + 8 * u + _EVENS_FIRST[n // 8 % 8]], scales)


def kernel_weight(call):
    """[K, N] in float32, padding included."""
    kernel = call["kernel"]
    codes = call["codes"]
    scales = call["scales"]
    zeros = call.get("zeros")
    bits = call.get("bits")
    if (size := call.get("group_size", -1)) != -1:
        group_axis = 1 if kernel == "RDNAHybridW4A16" else 0
        assert size * scales.shape[group_axis] == len(call["inputs"])
    if kernel == "Marlin":
        return _marlin(codes, scales, zeros)
    if kernel == "Machete":  # its zero points come multiplied by the scales
        zeros = call["midpoint"] if zeros is None else np.rint(-zeros / scales).astype(int)
        return _scaled(unpack(np.ascontiguousarray(codes), bits), zeros, scales)
    if kernel in ("Exllama", "RDNA3W4A16"):
        values = unpack(codes, bits)
        return _scaled(_unshuffled(values) if bits == 4 else values, _along_rows(zeros, bits) + 1, scales)
    if kernel == "RDNAHybridW4A16":
        values = _unshuffled(_bytes_down(codes.view(np.uint8).T, 4))
        return _scaled(values, 8 if zeros is None else unpack(zeros, 4).T, scales.T)
    assert kernel == "TritonW4A16"
    return _scaled(_along_rows(codes, bits), call["midpoint"] if zeros is None else _along_rows(zeros, bits), scales)


def layer_weight(call, inputs, outputs):
    """What one rank's call makes of the layer's inputs: zero rows for those that it does not see."""
    weight = kernel_weight(call)
    seen = call["inputs"] >= 0
    result = np.zeros((inputs, outputs), np.float32)
    np.add.at(result, call["inputs"][seen], weight[seen, :outputs])
    return result


def expert_weight(call, stack, expert):
    """[K, N] of "w13" or "w2", padding included."""
    bits = call["bits"]
    codes = call[f"{stack}_codes"][expert]
    scales = call[f"{stack}_scales"][expert]
    zeros = call[f"{stack}_zeros"]
    if zeros is not None:
        zeros = zeros[expert]
    if call["kernel"] == "Marlin MoE":
        assert bits == 2 * codes.shape[1] // scales.shape[1]
        return _marlin(codes, scales, zeros)
    values = _bytes_down(codes.T, bits)
    assert call["block_shape"][1] * scales.shape[1] == len(values)
    return _scaled(values, 1 << (bits - 1) if zeros is None else _bytes_down(zeros, bits).T, scales.T)
