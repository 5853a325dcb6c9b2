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

    def swap(a: np.uint32, b: np.uint32, shift: int, mask: int) -> tuple[np.uint32, np.uint32]:
        moved = u32(u32(a >> shift) ^ b) & u32(mask)
        return u32(a ^ u32(moved << shift)), u32(b ^ moved)

    # Eight neighbouring words are an 8 x 8 matrix of nibbles; three rounds of block swaps transpose it.
    lines = np.empty((8, result.shape[1]), u32)
    for row in range(codes.shape[0]):
        source = codes[row]
        for i in range(8):
            line = lines[i]
            for m in range(line.shape[0]):
                line[m] = source[8 * m + i]
        for i in range(4):
            upper, lower = lines[i], lines[i + 4]
            for m in range(upper.shape[0]):
                upper[m], lower[m] = swap(upper[m], lower[m], 16, 0x0000FFFF)
        for i in (0, 1, 4, 5):
            upper, lower = lines[i], lines[i + 2]
            for m in range(upper.shape[0]):
                upper[m], lower[m] = swap(upper[m], lower[m], 8, 0x00FF00FF)
        for i in range(0, 8, 2):
            upper, lower, even, odd = lines[i], lines[i + 1], result[8 * row + i], result[8 * row + i + 1]
            for m in range(upper.shape[0]):
                even[m], odd[m] = swap(upper[m], lower[m], 4, 0x0F0F0F0F)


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
