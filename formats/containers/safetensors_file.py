"""Safetensors: read a header and say exactly what is wrong with it, or plan a new file.

A file is the header's length in 8 bytes, the header in JSON, and then the tensors' data with no gaps.
"""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from gptqkit.formats import limits
from gptqkit.formats.containers.json_file import Json, refuse_too_many_values
from gptqkit.formats.containers.offset_writer import FilePlan
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR, SHARD_CORRUPT
from gptqkit.formats.containers.usual_header import read_usual_header
from gptqkit.formats.dtypes import (
    BY_SAFETENSORS_NAME,
    SUB_BYTE_BITS,
    DType,
    Shape,
    name_of,
    safetensors_form,
    sub_byte_dtype,
)
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, LIMIT_EXCEEDED, CheckpointError, unreadable
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.tensor import StoredTensor, Tensor

_LENGTH_BYTES = 8
_METADATA = "__metadata__"
# No real size or offset comes near this, and below it NumPy's arithmetic cannot overflow.
_TOO_LARGE = 1 << 48
# Other containers that are found under this one's name, by their first bytes.
_OTHER_CONTAINERS = {b"GGUF": "GGUF file", b"PK\x03\x04": "PyTorch pickle", b"\x80\x02": "PyTorch pickle"}
# In the files that we write, the data begins at a multiple of the first, and tensors at one of the second if they can.
_DATA_ALIGNMENT = 64
_TENSOR_ALIGNMENT = 16

_quoted = json.JSONEncoder().encode  # as `json.dumps`, which first looks through its options


class Contents(NamedTuple):
    """What one weights file holds."""

    tensors: Mapping[str, Tensor]
    metadata: dict[str, str]


# Reading


def read_header(file: File) -> Contents:
    """List a file's tensors and metadata. Raises CheckpointError unless the header fits the file exactly."""
    if isinstance(file, LocalFile):
        file.keep_open()
    length = _header_length(file)
    text = _header_text(file, length)
    data_start = _LENGTH_BYTES + length
    usual = read_usual_header(text, file, data_start)
    if usual and (rest := _parse_object(file, usual.rest)) is not None:
        return Contents(usual.tensors, _take_metadata(file, rest))

    header = _parse_object(file, text)
    if header is None:
        raise _not_json(file)
    metadata = _take_metadata(file, header)
    tensors = {name: _tensor(file, name, entry, data_start) for name, entry in header.items()}
    _check_coverage(file, tensors, data_start)
    return Contents(tensors, metadata)


def _header_length(file: File) -> int:
    head = bytes(file.read(0, PROBE_BYTES))
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    room = file.size - _LENGTH_BYTES
    if room > 0 and length <= min(room, limits.HEADER_BYTES):
        return length
    refuse_failed_download(file, head, SHARD_CORRUPT)
    raise _explain_length(file, head, length)


def _explain_length(file: File, head: bytes, length: int) -> CheckpointError:
    """Say why a file's first bytes give a length that no header of it can have."""
    for magic, container in _OTHER_CONTAINERS.items():
        if head.startswith(magic):
            message = f"The file is a {container}, not safetensors."
            return unreadable(SHARD_CORRUPT, message, file.name, fix="Restore its name.", cause=f"a {container}")
    after_length = head[_LENGTH_BYTES:]
    if after_length and not after_length.startswith(b"{"):
        message = "The file does not begin with a safetensors header."
        return unreadable(SHARD_CORRUPT, message, file.name, cause="no header")
    if length > limits.HEADER_BYTES:
        message = f"The header claims {length:,} bytes; the limit is {limits.HEADER_BYTES:,}."
        return unreadable(LIMIT_EXCEEDED, message, file.name, cause="header too large", data={"bytes": length})
    message = f"The file is truncated: it ends inside its header, after {file.size:,} bytes."
    return unreadable(SHARD_CORRUPT, message, file.name, cause="header truncated", data={"bytes": file.size})


def _header_text(file: File, length: int) -> str:
    """The header, if it is text and within our limits."""
    data = file.read(_LENGTH_BYTES, length)
    if data.count(b'"data_offsets"') > limits.TENSORS:
        message = f"The header lists over {limits.TENSORS:,} tensors."
        raise unreadable(LIMIT_EXCEEDED, message, file.name, cause="too many tensors")
    refuse_too_many_values(data, file.name)
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise _not_json(file) from None


def _parse_object(file: File, text: str) -> Json | None:
    """The JSON object, if the text is one. A parser would keep the last of two equal names, so they are refused."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            counts = Counter(key for key, _ in pairs)
            name = max(counts, key=counts.__getitem__)
            message = "The header lists this name twice."
            raise unreadable(DUPLICATE_TENSOR, message, file.name, name, cause="twice in one header")
        return mapping

    try:
        value = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _not_json(file: File) -> CheckpointError:
    message = "The header is not a JSON object: the start of the file is damaged."
    return unreadable(SHARD_CORRUPT, message, file.name, cause="header not JSON")


def _take_metadata(file: File, header: Json) -> dict[str, str]:
    """Remove the metadata from the header, and return it."""
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        message = "The header's __metadata__ is not a mapping of strings."
        raise unreadable(SHARD_CORRUPT, message, file.name, cause="invalid metadata")
    return metadata


def _tensor(file: File, name: str, entry: Any, data_start: int) -> StoredTensor:
    """The tensor that one entry of the header describes."""
    try:
        dtype = BY_SAFETENSORS_NAME.get(entry["dtype"])
        shape = entry["shape"]
        begin, end = entry["data_offsets"]
    except (KeyError, TypeError, ValueError):
        raise _invalid_entry(file, name) from None
    if not _is_sound(shape, begin, end):
        raise _invalid_entry(file, name)
    size = end - begin
    if bits := SUB_BYTE_BITS.get(entry["dtype"]):
        if math.prod(shape) * bits != 8 * size:
            raise _wrong_size(file, name, entry["dtype"], shape, size)
        return StoredTensor(sub_byte_dtype(entry["dtype"], tuple(shape)), (size,), file, data_start + begin)
    if dtype is None:
        message = f"The dtype {entry['dtype']!r} is unknown."
        data = {"dtype": entry["dtype"]}
        raise unreadable(FORMAT_UNSUPPORTED, message, file.name, name, cause="unknown dtype", data=data)
    if math.prod(shape) * dtype.itemsize != size:
        raise _wrong_size(file, name, name_of(dtype), shape, size)
    return StoredTensor(dtype, tuple(shape), file, data_start + begin)


def _wrong_size(file: File, name: str, dtype_name: str, shape: list[int], size: int) -> CheckpointError:
    message = f"The header gives {size:,} bytes to {dtype_name} of shape {shape}."
    return unreadable(SHARD_CORRUPT, message, file.name, name, cause="size against shape", data={"bytes": size})


def _is_sound(shape: Any, begin: Any, end: Any) -> bool:
    """Whether an entry's shape and offsets are whole numbers that an array can have."""
    if type(shape) is not list or len(shape) > limits.TENSOR_RANK:
        return False
    for number in (begin, end, *shape):
        if type(number) is not int or not 0 <= number < _TOO_LARGE:
            return False
    if 0 in shape:
        # An empty tensor takes no bytes, so nothing else bounds its other sizes.
        return math.prod(size for size in shape if size) < _TOO_LARGE
    return True


def _invalid_entry(file: File, name: str) -> CheckpointError:
    message = "The header entry lacks a valid dtype, shape or data_offsets."
    return unreadable(SHARD_CORRUPT, message, file.name, name, cause="invalid entry")


def _check_coverage(file: File, tensors: dict[str, StoredTensor], data_start: int) -> None:
    """Raise unless the tensors fill the rest of the file, one after another."""
    position = data_start
    first_cut = None
    for offset, size, name in sorted((tensor.offset, tensor.nbytes, name) for name, tensor in tensors.items()):
        if offset < position:
            message = "The tensor's data overlaps the one before it."
            raise unreadable(SHARD_CORRUPT, message, file.name, name, cause="overlap")
        if offset > position:
            message = "The tensor's data leaves a gap after the one before it."
            raise unreadable(SHARD_CORRUPT, message, file.name, name, cause="gap")
        position += size
        if first_cut is None and position > file.size:
            first_cut = name

    sizes = {"bytes": file.size, "expected_bytes": position}
    if position > file.size:
        message = f"The file is truncated: it has {file.size:,} of {position:,} bytes and ends in this tensor."
        raise unreadable(SHARD_CORRUPT, message, file.name, first_cut, cause="truncated", data=sizes)
    if position < file.size:
        message = f"The file has {file.size - position:,} bytes after its last tensor."
        raise unreadable(SHARD_CORRUPT, message, file.name, cause="trailing bytes", data=sizes)


# Writing


class _Entry(NamedTuple):
    """The part of a tensor's entry that thousands of experts share."""

    stated_form: str  # its dtype and shape, in JSON
    size: int
    alignment: int  # that the next tensor keeps after it


def shard_name(number: int, total: int) -> str:
    """The name that the Hub's tools give to a shard. Numbers begin at 1."""
    if total == 1:
        return "model.safetensors"
    return f"model-{number:05}-of-{total:05}.safetensors"


def plan_safetensors(
    file: str, tensors: Iterable[tuple[str, tuple[DType, Shape]]], metadata: Mapping[str, str] | None = None
) -> FilePlan:
    """Plan one file for these tensors, each given as its name with its dtype and shape."""
    names = []
    entries = []
    for name, (dtype, shape) in tensors:
        names.append(name)
        entries.append(_entry_for(dtype, shape))
    # The format allows no gaps, so odd sizes go last to leave every tensor aligned.
    order = sorted(range(len(entries)), key=lambda number: entries[number].alignment, reverse=True)

    stated_metadata = {**(metadata or {}), "format": "pt"}
    members = [f'"{_METADATA}":{_compact(stated_metadata)}']
    begins = [0] * len(entries)
    position = 0
    for number in order:
        stated_form, size, _ = entries[number]
        members.append(f'{_quoted(names[number])}:{{{stated_form},"data_offsets":[{position},{position + size}]}}')
        begins[number] = position
        position += size

    header = _encode_header(members)
    return FilePlan(
        sizes={file: len(header) + position},
        names=[names[number] for number in order],
        files=[file] * len(names),
        offsets=[len(header) + begin for begin in begins],
        header=header,
    )


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


@lru_cache(maxsize=1024)
def _entry_for(dtype: DType, shape: Shape) -> _Entry:
    dtype_name, stated_shape = safetensors_form(dtype, shape)
    size = math.prod(shape) * dtype.itemsize
    return _Entry(f'"dtype":"{dtype_name}","shape":{_compact(stated_shape)}', size, math.gcd(size, _TENSOR_ALIGNMENT))


def _encode_header(members: list[str]) -> bytes:
    """The bytes that open a file: the length, then the JSON object, padded with spaces to align the data."""
    text = f"{{{','.join(members)}}}".encode()
    padding = -(_LENGTH_BYTES + len(text)) % _DATA_ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
