"""Read a sound safetensors header that is spelled the usual way, in a third of a JSON parser's time and memory.

It judges nothing. At the first thing out of the ordinary it gives up, and safetensors_file.py reads the header in full.
"""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.dtypes import BY_SAFETENSORS_NAME, DType, Shape
from gptqkit.formats.sources.folder import File
from gptqkit.formats.tensor import StoredTensor

_SIZE = r"[1-9][0-9]{0,13}"
_METADATA = r'"__metadata__": ?\{[^{}]*\}'
_OPENING = re.compile(rf"\{{(?:(?P<metadata>{_METADATA}), ?)?")
_CLOSING = re.compile(rf"(?P<metadata>{_METADATA})?\}} *")
_ENTRY = re.compile(
    r'"([^"\\\x00-\x1f]*)": ?\{'
    r'("dtype":[^\]]*\]), ?'  # `_FORM` checks this, once for all the entries that share it
    rf'"data_offsets": ?\[([0-9]+), ?({_SIZE})\]\}}'
    r'(?:, ?(?=")|(?=\}))'
)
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
    if opening is None:
        return None
    tensors = {}
    position = opening.end()
    offset = data_start
    last_end = "0"
    while entry := _ENTRY.match(text, position):
        name, stated_form, begin, end = entry.groups()
        form = _parse_form(stated_form)
        if form is None or begin != last_end or name in tensors:
            return None
        dtype, shape, nbytes = form
        tensors[name] = StoredTensor(dtype, shape, file, offset)
        offset += nbytes
        if offset != data_start + int(end):
            return None
        last_end = end
        position = entry.end()

    closing = _CLOSING.fullmatch(text, position)
    if closing is None or not tensors or "__metadata__" in tensors or offset != file.size:
        return None
    members = [part["metadata"] for part in (opening, closing) if part["metadata"]]
    return UsualHeader(tensors, "{" + ",".join(members) + "}")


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
