"""Turn codes packed along K into codes packed along N, and back. AWQ, TurboMind and Triton hold them so."""

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.jit import hot_loop

u32 = np.uint32


def pack_along_outputs(codes: Array, bits: int) -> Array:
    """Repack 4-bit or 8-bit codes from [K/P, N] to [K, N/P], for P = 32/bits fields a word."""
    per_word = 32 // bits
    result = np.empty((len(codes) * per_word, codes.shape[1] // per_word), u32)
    spread = _spread_nibbles if bits == 4 else _spread_bytes
    spread(np.ascontiguousarray(codes), result)
    return result


def unpack_along_outputs(words: Array, bits: int) -> Array:
    """Repack 4-bit or 8-bit codes from [K, N/P] to [K/P, N]."""
    per_word = 32 // bits
    result = np.empty((len(words) // per_word, words.shape[1] * per_word), u32)
    collect = _collect_nibbles if bits == 4 else _collect_bytes
    collect(np.ascontiguousarray(words).view(u32), result)
    return result


@hot_loop
def _spread_nibbles(codes: Array, result: Array) -> None:
    """Turn each row of words into eight rows, one for each of its inputs."""

    def by_input(first: np.uint8, second: np.uint8) -> tuple[np.uint8, np.uint8]:
        """Two outputs' bytes, each with two inputs, as two inputs' bytes, each with the two outputs."""
        return np.uint8((first & 0x0F) | np.uint8(second << 4)), np.uint8((first >> 4) | (second & 0xF0))

    for row in range(codes.shape[0]):
        source = codes[row].view(np.uint8)
        out = result[8 * row : 8 * row + 8].view(np.uint8)
        k0, k1, k2, k3, k4, k5, k6, k7 = out[0], out[1], out[2], out[3], out[4], out[5], out[6], out[7]
        for m in range(k0.shape[0]):
            k0[m], k1[m] = by_input(source[8 * m], source[8 * m + 4])
            k2[m], k3[m] = by_input(source[8 * m + 1], source[8 * m + 5])
            k4[m], k5[m] = by_input(source[8 * m + 2], source[8 * m + 6])
            k6[m], k7[m] = by_input(source[8 * m + 3], source[8 * m + 7])


@hot_loop
def _spread_bytes(codes: Array, result: Array) -> None:
    """Turn each row of words into four rows, one for each of its inputs."""
    for row in range(codes.shape[0]):
        source = codes[row]
        for j in range(4):
            out = result[4 * row + j].view(np.uint8)
            for n in range(source.shape[0]):
                out[n] = np.uint8(source[n] >> u32(8 * j))


@hot_loop
def _collect_nibbles(words: Array, result: Array) -> None:
    """Join eight input rows into one, reading as the kernel does: byte m of a row holds outputs 2m and 2m + 1."""
    for row in range(result.shape[0]):
        data = words[8 * row : 8 * row + 8].view(np.uint8)
        k0, k1, k2, k3, k4, k5, k6, k7 = data[0], data[1], data[2], data[3], data[4], data[5], data[6], data[7]
        pairs = result[row].view(np.uint64)
        for m in range(pairs.shape[0]):
            even = u32(k0[m]) | u32(u32(k2[m]) << 8) | u32(u32(k4[m]) << 16) | u32(u32(k6[m]) << 24)
            odd = u32(k1[m]) | u32(u32(k3[m]) << 8) | u32(u32(k5[m]) << 16) | u32(u32(k7[m]) << 24)
            first = u32(even & 0x0F0F0F0F) | u32(u32(odd & 0x0F0F0F0F) << 4)
            second = u32(u32(even >> 4) & 0x0F0F0F0F) | u32(odd & 0xF0F0F0F0)
            pairs[m] = np.uint64(first) | (np.uint64(second) << np.uint64(32))


@hot_loop
def _collect_bytes(words: Array, result: Array) -> None:
    """Join four input rows into one. Byte n of a row holds output n."""
    for row in range(result.shape[0]):
        data, out = words[4 * row : 4 * row + 4].view(np.uint8), result[row]
        k0, k1, k2, k3 = data[0], data[1], data[2], data[3]
        for n in range(out.shape[0]):
            out[n] = u32(k0[n]) | u32(u32(k1[n]) << 8) | u32(u32(k2[n]) << 16) | u32(u32(k3[n]) << 24)
