"""Read a module a band at a time: a run of its inputs, with all of its outputs.

A band is packed while it is still in the processor's cache. The proof reads strips instead, with code of its own.
"""

from collections.abc import Callable

from gptqkit.formats.dtypes import Array
from gptqkit.formats.fields import word_count
from gptqkit.formats.layer import BandReader, Groups, Layer
from gptqkit.formats.model import Linear


def band_reader(linear: Linear) -> BandReader:
    """A reader of the module's bands: from its file if they lie there, and otherwise out of the whole layer."""
    if linear.bands:
        return linear.bands()
    layer = linear.layer()
    return bands_of(layer.bits, layer, lambda words: layer.codes[words])


def bands_of(bits: int, groups: Groups | Layer, rows_of_codes: Callable[[slice], Array]) -> BandReader:
    """A reader of bands, each with just the groups that it uses. A band must begin where a word does."""

    def band(inputs: slice) -> Layer:
        g_idx = groups.g_idx[inputs]
        used = slice(int(g_idx.min()), int(g_idx.max()) + 1)
        codes = rows_of_codes(slice(word_count(inputs.start, bits), word_count(inputs.stop, bits)))
        zeros = None if groups.zeros is None else groups.zeros[used]
        return Layer(bits, codes, groups.scales[used], zeros, g_idx - used.start)

    return band
