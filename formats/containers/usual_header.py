"""Read a sound safetensors header that is spelled the usual way, in a third of a JSON parser's time and memory.

It judges nothing. At the first thing out of the ordinary it gives up, and safetensors_file.py reads the header in full.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.dtypes import BY_SAFETENSORS_NAME, DType, Shape
from gptqkit.formats.sources.folder import File
from gptqkit.formats.tensor import StoredTensor

_SIZE = r"[1-9][0-9]{0,13}"
_METADATA = r'"__metadata__": ?\{[^{}]*\}'
_OPENING = re.compile(rf"\{{(?:(?P<metadata>{_METADATA}), ?)?")
_CLOSING = re.compile(rf"(?:, ?(?P<metadata>{_METADATA}))?\}} *")
_ENTRY = re.compile(
    r', ?"([^"\\\x00-\x1f]*)": ?\{'
    r'("dtype":[^\]]{0,200}\]), ?'  # `_FORM` checks this, once for all the entries that share it
    r'"data_offsets": ?\[([0-9]+), ?([0-9]+)\]\}'
)
_END_OF_ENTRY = "]}"
_PIECE_CHARACTERS = 1 << 16  # so many stay in the processor's cache while they are split
_FORM = re.compile(rf'"dtype": ?"(?P<dtype>\w+)", ?"shape": ?\[(?P<shape>{_SIZE}(?:, ?{_SIZE})*)?\]')


class UsualHeader(NamedTuple):
    """A header's tensors, and what is left of it without them."""

    tensors: dict[str, StoredTensor]
    rest: str  # a JSON object, with the metadata or with nothing


class _Form(NamedTuple):
    dtype: DType
    shape: Shape
    nbytes: int


def read_usual_header(text: str, file: File, data_start: int) -> UsualHeader | None:
    """The header, if it lists each tensor once and in the order of their data, which fills the rest of the file."""
    opening = _OPENING.match(text)
    end_of_entries = text.rfind(_END_OF_ENTRY) + len(_END_OF_ENTRY)
    closing = _CLOSING.fullmatch(text, end_of_entries)
    if opening is None or closing is None:
        return None

    tensors = {}
    listed = 0
    filled = 0  # bytes of data
    for piece in _pieces(text, opening.end(), end_of_entries):
        cells = _ENTRY.split(piece)
        unmatched, names, stated_forms, begins, ends = (cells[column::5] for column in range(5))
        forms = [form for form in map(_parse_form, stated_forms) if form]
        if any(unmatched) or len(forms) < len(names):
            return None
        bounds = list(accumulate([form.nbytes for form in forms], initial=filled))
        spelled = list(map(str, bounds))
        if begins != spelled[:-1] or ends != spelled[1:]:
            return None
        for name, (dtype, shape, _), begin in zip(names, forms, bounds, strict=False):
            tensors[name] = StoredTensor(dtype, shape, file, data_start + begin)
        listed += len(names)
        filled = bounds[-1]

    if not tensors or len(tensors) < listed or "__metadata__" in tensors or data_start + filled != file.size:
        return None
    members = [part["metadata"] for part in (opening, closing) if part["metadata"]]
    return UsualHeader(tensors, "{" + ",".join(members) + "}")


def _pieces(text: str, start: int, stop: int) -> Iterator[str]:
    """The entries between these positions, some hundreds at a time. Even the first has a comma before it."""
    comma = ","
    while start < stop:
        cut = text.find(_END_OF_ENTRY, start + _PIECE_CHARACTERS, stop)
        end = stop if cut < 0 else cut + len(_END_OF_ENTRY)
        yield comma + text[start:end]
        comma = ""
        start = end


@lru_cache(maxsize=1024)
def _parse_form(text: str) -> _Form | None:
    """An entry's dtype and shape. Thousands of experts share a few."""
    form = _FORM.fullmatch(text)
    if form is None or form["dtype"] not in BY_SAFETENSORS_NAME:
        return None
    dtype = BY_SAFETENSORS_NAME[form["dtype"]]
    shape = tuple(map(int, form["shape"].split(","))) if form["shape"] else ()
    if len(shape) > limits.TENSOR_RANK:
        return None
    return _Form(dtype, shape, math.prod(shape) * dtype.itemsize)
