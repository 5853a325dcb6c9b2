"""Safetensors headers: read one and say exactly what is wrong with it, or build one."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gptqkit.formats import limits
from gptqkit.formats.containers.json_file import Json, refuse_too_many_values
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR, SHARD_CORRUPT
from gptqkit.formats.dtypes import BY_SAFETENSORS_NAME, SAFETENSORS_NAME, DType, Shape, name_of
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, LIMIT_EXCEEDED, CheckpointError, unreadable
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.tensor import StoredTensor, Tensor


def read_header(file: File) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's tensors and metadata."""
    if isinstance(file, LocalFile):
        file.keep_open()
    length = _header_length(file)
    header = _parse(file, length)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _corrupt(file, "The header's __metadata__ is not a mapping of strings.")
    start = 8 + length
    tensors = {name: _entry(file, name, entry, start) for name, entry in header.items()}
    _check_coverage(file, tensors, start)
    return dict(tensors), metadata


def _corrupt(file: File, message: str, tensor: str | None = None) -> CheckpointError:
    return unreadable(SHARD_CORRUPT, message, file.name, tensor)


def _header_length(file: File) -> int:
    head = bytes(file.read(0, PROBE_BYTES))
    length = int.from_bytes(head[:8], "little")
    if len(head) > 8 and length <= min(file.size - 8, limits.HEADER_BYTES):
        return length
    refuse_failed_download(file, head, SHARD_CORRUPT)
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"GGUF")):
        kind = "GGUF file" if head.startswith(b"GGUF") else "PyTorch pickle"
        raise unreadable(SHARD_CORRUPT, f"The file is a {kind}, not safetensors.", file.name, fix="Restore its name.")
    if len(head) > 8 and head[8:9] != b"{":
        raise _corrupt(file, "The file does not begin with a safetensors header.")
    if length > limits.HEADER_BYTES:
        message = f"The header claims {length:,} bytes; the limit is {limits.HEADER_BYTES:,}."
        raise unreadable(LIMIT_EXCEEDED, message, file.name)
    raise _corrupt(file, f"The file is truncated: it ends inside its header, after {file.size:,} bytes.")


def _parse(file: File, length: int) -> Json:
    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            name = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise unreadable(DUPLICATE_TENSOR, "The header lists this name twice.", file.name, name)
        return mapping

    text = file.read(8, length)
    if text.count(b'"data_offsets"') > limits.TENSORS:
        raise unreadable(LIMIT_EXCEEDED, f"The header lists over {limits.TENSORS:,} tensors.", file.name)
    refuse_too_many_values(text, file.name)
    try:
        header = json.loads(text.decode(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _corrupt(file, "The header is not a JSON object: the start of the file is damaged.")
    return header


def _entry(file: File, name: str, entry: Any, start: int) -> StoredTensor:
    try:
        dtype, shape = BY_SAFETENSORS_NAME.get(entry["dtype"]), entry["shape"]
        begin, end = entry["data_offsets"]
        sound = type(shape) is list and len(shape) <= limits.TENSOR_RANK
        for number in (begin, end, *shape):
            sound = sound and type(number) is int and 0 <= number < 1 << 48
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or (0 in shape and math.prod(filter(None, shape)) >= 1 << 48):
        raise _corrupt(file, "The header entry lacks a valid dtype, shape or data_offsets.", name)
    if dtype is None:
        raise unreadable(FORMAT_UNSUPPORTED, f"The dtype {entry['dtype']!r} is unknown.", file.name, name)
    if math.prod(shape) * dtype.itemsize != end - begin:
        raise _corrupt(file, f"The header gives {end - begin:,} bytes to {name_of(dtype)} of shape {shape}.", name)
    return StoredTensor(dtype, tuple(shape), file, start + begin)


def _check_coverage(file: File, tensors: dict[str, StoredTensor], start: int) -> None:
    position, first_cut = start, None
    for offset, size, name in sorted((tensor.offset, tensor.nbytes, name) for name, tensor in tensors.items()):
        if offset != position:
            relation = "overlaps" if offset < position else "leaves a gap after"
            raise _corrupt(file, f"The tensor's data {relation} the one before it.", name)
        position += size
        if first_cut is None and position > file.size:
            first_cut = name
    if position > file.size:
        message = f"The file is truncated: it has {file.size:,} of {position:,} bytes and ends in this tensor."
        raise _corrupt(file, message, first_cut)
    if position < file.size:
        raise _corrupt(file, f"The file has {file.size - position:,} bytes after its last tensor.")


def build_header(tensors: Iterable[tuple[str, DType, Shape]]) -> tuple[bytes, dict[str, int], int]:
    """The bytes that open a file, each tensor's offset in it, and the file's size."""
    sized = [(name, dtype, shape, math.prod(shape) * dtype.itemsize) for name, dtype, shape in tensors]
    # The format allows no gaps, so odd sizes go last to leave every tensor aligned.
    sized.sort(key=lambda entry: -math.gcd(entry[3], 16))
    header: Json = {"__metadata__": {"format": "pt"}}
    offsets, position = {}, 0
    for name, dtype, shape, size in sized:
        header[name] = {"dtype": SAFETENSORS_NAME[dtype], "shape": shape, "data_offsets": (position, position + size)}
        offsets[name] = position
        position += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    start = 8 + len(text)
    offsets = {name: start + offset for name, offset in offsets.items()}
    return len(text).to_bytes(8, "little") + text, offsets, start + position
