"""The compiled loops that move codes into Marlin's 16 x 64 tiles, and out of them.

The writers follow the packer's formula and the readers follow the kernel, so that neither can hide the other's mistake.
"""

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.jit import hot_loop

u32 = np.uint32


@hot_loop
def tile_4bit(codes: Array, tiles: Array) -> None:
    """Write 4-bit codes into tiles.

    Input 16a + 8h + 2t + e of output 64c + 16w + 8m + u goes to row a, word 128c + 16u + 4t + w, field 4e + 2m + h.
    """

    def swap(a: np.uint32, b: np.uint32, shift: int, mask: int) -> tuple[np.uint32, np.uint32]:
        moved = u32(u32(a >> shift) ^ b) & u32(mask)
        return u32(a ^ u32(moved << shift)), u32(b ^ moved)

    # Words move in and out of four lines, so that the arithmetic between runs on whole vectors.
    lines = np.empty((4, codes.shape[1] // 2), u32)
    t0, t1, t2, t3 = lines[0], lines[1], lines[2], lines[3]
    for a in range(tiles.shape[0]):
        top, bottom, out = codes[2 * a], codes[2 * a + 1], tiles[a]
        for run in range(codes.shape[1] // 16):
            for u in range(8):
                j, m0, m1 = u32(8 * run + u), u32(16 * run + u), u32(16 * run + 8 + u)
                t0[j], t1[j], t2[j], t3[j] = top[m0], bottom[m0], top[m1], bottom[m1]
        for i in range(t0.shape[0]):
            # Byte t of each of these four is byte 2e + m of word t.
            (e0m0, e1m0), (e0m1, e1m1) = swap(t0[i], t1[i], 4, 0x0F0F0F0F), swap(t2[i], t3[i], 4, 0x0F0F0F0F)
            (e0_even, e0_odd), (e1_even, e1_odd) = swap(e0m0, e0m1, 8, 0x00FF00FF), swap(e1m0, e1m1, 8, 0x00FF00FF)
            t0[i], t2[i] = swap(e0_even, e1_even, 16, 0xFFFF)
            t1[i], t3[i] = swap(e0_odd, e1_odd, 16, 0xFFFF)
        for c in range(codes.shape[1] // 64):
            for u in range(8):
                for w in range(4):
                    j, word = u32(32 * c + 8 * w + u), u32(128 * c + 16 * u + w)
                    out[word], out[u32(word + 4)], out[u32(word + 8)], out[u32(word + 12)] = t0[j], t1[j], t2[j], t3[j]


@hot_loop
def tile_8bit(codes: Array, tiles: Array) -> None:
    """Write 8-bit codes into tiles.

    Input 16a + 8h + 2t + e of output 64c + 16w + 8m + u goes to row a, word 256c + 32u + 8t + 2w + m, field 2e + h.
    """
    for a in range(tiles.shape[0]):
        out = tiles[a]
        for half in range(2):
            top, bottom = codes[4 * a + half], codes[4 * a + half + 2]
            for n in range(codes.shape[1]):
                e0 = (top[n] & 0x00FF00FF) | ((bottom[n] & 0x00FF00FF) << 8)
                e1 = ((top[n] >> 8) & 0x00FF00FF) | (bottom[n] & 0xFF00FF00)
                word = 256 * (n >> 6) + 32 * (n & 7) + 16 * half + ((n >> 3) & 7)
                out[word] = (e0 & 0xFFFF) | (e1 << 16)
                out[word + 8] = (e0 >> 16) | (e1 & 0xFFFF0000)


@hot_loop
def read_4bit(tiles: Array, codes: Array) -> None:
    """Read 4-bit tiles as the kernel does.

    A GPU lane loads four words, one per 16 x 16 fragment, and lanes 4u to 4u + 3 hold outputs u and u + 8.

    Each word is two half2 registers: shifts of 0 and 4 give the first output's upper and lower eight inputs, and
    8 and 12 the second's. Bits 0 and 16 after the shift are the lane's two neighbouring inputs.
    """

    def pair(word: np.uint32, shift: int) -> np.uint32:
        return u32(u32(u32(word >> shift) & 0x0F) | u32(u32(word >> (shift + 12)) & 0xF0))

    def eight_inputs(a: np.uint32, b: np.uint32, c: np.uint32, d: np.uint32, shift: int) -> np.uint32:
        return u32(pair(a, shift) | u32(pair(b, shift) << 8) | u32(pair(c, shift) << 16) | u32(pair(d, shift) << 24))

    held = np.empty((4, tiles.shape[1] // 4), u32)  # one line for each of four neighbouring lanes
    p, q, r, s = held[0], held[1], held[2], held[3]
    for row in range(tiles.shape[0]):
        tile, upper, lower = tiles[row], codes[2 * row], codes[2 * row + 1]
        for block in range(tiles.shape[1] // 128):
            for u in range(8):
                for fragment in range(4):
                    j, at = u32(32 * block + 8 * fragment + u), u32(128 * block + 16 * u + fragment)
                    p[j], q[j], r[j], s[j] = tile[at], tile[u32(at + 4)], tile[u32(at + 8)], tile[u32(at + 12)]
        for i in range(p.shape[0]):
            a, b, c, d = p[i], q[i], r[i], s[i]
            p[i], q[i] = eight_inputs(a, b, c, d, 0), eight_inputs(a, b, c, d, 4)
            r[i], s[i] = eight_inputs(a, b, c, d, 8), eight_inputs(a, b, c, d, 12)
        for fragment in range(p.shape[0] // 8):
            for u in range(8):
                j, first, second = u32(8 * fragment + u), u32(16 * fragment + u), u32(16 * fragment + u + 8)
                upper[first], lower[first], upper[second], lower[second] = p[j], q[j], r[j], s[j]


@hot_loop
def read_8bit(tiles: Array, codes: Array) -> None:
    """Read 8-bit tiles as the kernel does.

    A lane loads eight words. Bytes 0 and 2 of each are its two upper inputs, and bytes 1 and 3 the lower.
    """
    for a in range(tiles.shape[0]):
        for c in range(tiles.shape[1] // 256):
            for lane in range(0, 32, 2):
                words, row = tiles[a, 256 * c + 8 * lane :], 4 * a + (lane >> 1 & 1)
                for index in range(8):
                    own, other, n = words[index], words[index + 8], 64 * c + 8 * index + (lane >> 2)
                    for side in range(2):
                        x, y = own >> (8 * side), other >> (8 * side)
                        value = (x & 0xFF) | ((x >> 8) & 0xFF00) | ((y & 0xFF) << 16) | ((y & 0xFF0000) << 8)
                        codes[row + 2 * side, n] = value
