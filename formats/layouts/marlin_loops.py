"""The compiled loops that move codes into Marlin's 16 x 64 tiles, and out of them.

The writers follow the packer's formula and the readers follow the kernel, so that neither can hide the other's mistake.
"""

import numpy as np

from gptqkit.formats.dtypes import Array
from gptqkit.formats.jit import hot_loop

u8 = np.uint8
u32 = np.uint32
u64 = np.uint64  # an unsigned index spares the test for a negative one, which would stop a loop from being vectorised


@hot_loop
def tile_4bit(codes: Array, tiles: Array) -> None:
    """Write 4-bit codes into tiles.

    Input 16a + 8h + 2t + e of output 64c + 16w + 8m + u goes to row a, word 128c + 16u + 4t + w, field 4e + 2m + h.
    """

    def even_fields(row: Array, start: int) -> np.uint32:
        both_m = u32(u32(row[u64(start)]) | u32(u32(row[u64(start + 32)]) << 8))
        return u32(u32(both_m | u32(both_m << 12)) & 0x0F0F0F0F)

    def word_from(top: Array, bottom: Array, start: int) -> np.uint32:
        return u32(even_fields(top, start) | u32(even_fields(bottom, start) << 4))

    for a in range(tiles.shape[0]):
        # Byte 256c + 64w + 32m + 4u + t of these holds e = 0 and 1, for h = 0 and for h = 1.
        top = codes[2 * a].view(u8)
        bottom = codes[2 * a + 1].view(u8)
        out = tiles[a]
        for c in range(codes.shape[1] // 64):
            for lane in range(32):  # 4u + t
                start = 256 * c + lane
                w0 = word_from(top, bottom, start)
                w1 = word_from(top, bottom, start + 64)
                w2 = word_from(top, bottom, start + 128)
                w3 = word_from(top, bottom, start + 192)
                at = 128 * c + 4 * lane
                out[u64(at)], out[u64(at + 1)], out[u64(at + 2)], out[u64(at + 3)] = w0, w1, w2, w3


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

    def pair(word: np.uint32, shift: int) -> np.uint8:
        return u8(u32(u32(word >> shift) & 0x0F) | u32(u32(word >> (shift + 12)) & 0xF0))

    # A tile's upper inputs, then its lower. Filling this first lets the compiler take many lanes at once.
    pairs = np.empty(512, u8)
    in_words = pairs.view(u64)
    for row in range(tiles.shape[0]):
        words = tiles[row]
        upper = codes[2 * row].view(u64)
        lower = codes[2 * row + 1].view(u64)
        for tile in range(tiles.shape[1] // 128):
            for lane in range(32):
                start = 128 * tile + 4 * lane
                loaded = words[u64(start)], words[u64(start + 1)], words[u64(start + 2)], words[u64(start + 3)]
                for fragment in range(4):
                    first = 64 * fragment + lane
                    second = first + 32
                    pairs[u64(first)] = pair(loaded[fragment], 0)
                    pairs[u64(first + 256)] = pair(loaded[fragment], 4)
                    pairs[u64(second)] = pair(loaded[fragment], 8)
                    pairs[u64(second + 256)] = pair(loaded[fragment], 12)
            for i in range(32):
                upper[u64(32 * tile + i)] = in_words[i]
                lower[u64(32 * tile + i)] = in_words[32 + i]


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
