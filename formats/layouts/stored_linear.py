"""Read a packed module from its stored tensors, through their codec."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gptqkit.formats.bands import bands_of
from gptqkit.formats.dtypes import Array, raw_bits
from gptqkit.formats.fields import word_count
from gptqkit.formats.layer import BandReader, Groups, Layer, Spec, Strip, inverse
from gptqkit.formats.layouts.codec import PERM, Codec, DecodeError, cuts_of
from gptqkit.formats.layouts.stored import StoredModule
from gptqkit.formats.layouts.strips import Cut
from gptqkit.formats.model import Linear, Place
from gptqkit.formats.tensor import StoredTensor, Tensor, read_together
from gptqkit.formats.unpacking import select_fields

_COLUMNS_AT_ONCE = 1024


def stored_linear(codec: Codec, module: StoredModule, spec: Spec) -> Linear:
    """The module that these tensors make. Their shapes must have been checked against the spec."""
    reader = _Reader(codec, module, spec)
    strips = strip_reader(codec, module.parts, spec, reader.groups, reader.places)
    if strips is None:
        return Linear(module.name, spec, reader.groups, reader.layer, reader.places)
    layer = reader.layer if codec.keeps_codes else strips.joined
    bands = reader.bands if codec.keeps_codes else None
    return Linear(module.name, spec, reader.groups, layer, reader.places, strips=strips.one_by_one, bands=bands)


class _Reader(NamedTuple):
    """Reads a module from its stored tensors."""

    codec: Codec
    module: StoredModule
    spec: Spec

    def places(self, part: str) -> Place | None:
        stored_as = self.codec.order_part if part == "g_idx" else part
        name, parts, suffixes = self.module
        return Place(parts[stored_as].file, f"{name}.{suffixes[stored_as]}") if stored_as in parts else None

    def groups(self) -> Groups:
        parts = read_together({part: tensor for part, tensor in self.module.parts.items() if part != "codes"})
        try:
            return self.codec.unpack_groups(parts, self.spec)
        except DecodeError as error:
            raise error.at(self.module.place(error.part)) from None

    def layer(self) -> Layer:
        parts = read_together(self.module.parts)
        try:
            return self.codec.unpack(parts, self.spec)
        except DecodeError as error:
            raise error.at(self.module.place(error.part)) from None

    def bands(self) -> BandReader:
        """For codes that lie in a file just as a Layer holds them."""
        codes = self.module.parts["codes"]
        assert isinstance(codes, StoredTensor)
        return bands_of(self.spec.bits, self.groups(), lambda words: raw_bits(codes.part(words).read()))


class StripReader(NamedTuple):
    """Reads a large module, a strip at a time."""

    codec: Codec
    spec: Spec
    codes_of: Callable[[Cut], Array]  # as a Layer holds them, with the rows in their stored order
    perm: Tensor | None
    groups: Callable[[], Groups]  # it also checks that `perm` is a permutation

    def one_by_one(self) -> Iterator[Strip]:
        """Each strip, with just the groups that it uses. Its rows stay in their stored order."""
        groups = self.groups()
        inputs = self.perm.read() if self.perm else np.arange(self.spec.inputs)
        outputs = np.arange(self.spec.outputs)
        for cut in cuts_of(self.codec, self.spec):
            g_idx = groups.g_idx[inputs[cut.inputs]]
            used = slice(int(g_idx.min()), int(g_idx.max()) + 1)
            scales = groups.scales[used, cut.outputs]
            zeros = None if groups.zeros is None else groups.zeros[used, cut.outputs]
            layer = Layer(self.spec.bits, self.codes_of(cut), scales, zeros, g_idx - used.start)
            yield Strip(inputs[cut.inputs], outputs[cut.outputs], layer, groups)

    def joined(self) -> Layer:
        """The whole layer, made without a second copy of its codes."""
        groups = self.groups()
        bits = self.spec.bits
        codes = np.empty((word_count(self.spec.inputs, bits), self.spec.outputs), np.uint32)
        for cut in cuts_of(self.codec, self.spec):
            words = slice(word_count(cut.inputs.start, bits), word_count(cut.inputs.stop, bits))
            codes[words, cut.outputs] = self.codes_of(cut)
        if self.perm:
            stored_at = inverse(self.perm.read())
            for start in range(0, self.spec.outputs, _COLUMNS_AT_ONCE):
                columns = slice(start, start + _COLUMNS_AT_ONCE)
                codes[:, columns] = select_fields(codes[:, columns], stored_at, bits)
        return Layer(bits, codes, groups.scales, groups.zeros, groups.g_idx)


def strip_reader(
    codec: Codec,
    parts: Mapping[str, Tensor],
    spec: Spec,
    groups: Callable[[], Groups],
    places: Callable[[str], Place | None],
) -> StripReader | None:
    """A reader of the module's strips, if it has any and its codes lie in a file as the codec would write them."""
    codes = parts["codes"]
    if not cuts_of(codec, spec) or not isinstance(codes, StoredTensor):
        return None
    _, shape = codec.outline(spec)["codes"]
    if codes.shape != shape:
        return None

    def codes_of(cut: Cut) -> Array:
        stored = codes.rows(cut.stored_rows.start, cut.stored_rows.stop)
        try:
            return codec.unpack_codes({"codes": stored}, cut.spec)
        except DecodeError as error:
            place = places(error.part)
            assert place is not None, "the codes are stored"
            raise error.at(place) from None

    return StripReader(codec, spec, codes_of, parts.get(PERM), groups)
