"""Check that the safetensors library opens the written shards, and that copies have the source's bytes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from gptqkit.converter.shards import Shard
from gptqkit.formats.containers.rules import SHARD_CORRUPT
from gptqkit.formats.dtypes import Shape, safetensors_form
from gptqkit.formats.faults import CheckpointError, Fault, unreadable
from gptqkit.formats.receipt import RECEIPT_MISMATCH
from gptqkit.formats.sources.folder import LocalFile

_PIECE_BYTES = 1 << 20
_FIX = "Convert again, onto another disk if you can. If it happens again, report it as a bug in gptqkit."

# What a safetensors header says of one tensor: its dtype and its shape.
_Entry: TypeAlias = tuple[str, Shape]


def confirm_library_opens(shard: Shard, root: Path) -> None:
    """Raise CheckpointError unless the library that loaders use finds just the planned tensors in the shard.

    The proof reads through our own parser, which might forgive what our own writer gets wrong.
    The library reads only the header, and takes much memory for a long one, so it is asked before the proof is planned.
    """
    if not shard.header:
        return  # raw files, which are no safetensors
    (file,) = shard.sizes
    planned = {name: form for job in shard.jobs for name, form in job.outline.items()}
    unplanned = []
    for name, entry in _listed_by_library(root, file):
        form = planned.pop(name, None)
        if form is None or safetensors_form(form[0], tuple(form[1])) != entry:
            unplanned.append(name)
    if not unplanned and not planned:
        return
    wrong = min([*unplanned, *planned])
    message = "The safetensors library does not find this tensor in the written file as it was planned."
    raise unreadable(SHARD_CORRUPT, message, file, wrong, _FIX, cause="not as planned")


def confirm_header_kept(shard: Shard, root: Path) -> None:
    """Raise CheckpointError unless the written shard still has the header and the size that the library was shown."""
    if not shard.header:
        return
    ((name, size),) = shard.sizes.items()
    file = LocalFile(root / name, name)
    if file.size != size or not _begins_with(file, shard.header):
        confirm_library_opens(shard, root)  # it may say what is wrong
        message = "The file's header changed while its tensors were written."
        raise unreadable(SHARD_CORRUPT, message, name, fix=_FIX, cause="not as planned")


def _begins_with(file: LocalFile, header: bytes) -> bool:
    """Compare a piece at a time, since a header may take tens of megabytes."""
    pieces = ((start, header[start : start + _PIECE_BYTES]) for start in range(0, len(header), _PIECE_BYTES))
    return all(file.read(start, len(piece)) == piece for start, piece in pieces)


def _listed_by_library(root: Path, file: str) -> Iterator[tuple[str, _Entry]]:
    """The library checks every offset and size as it opens a file. It reads no value, so bfloat16 needs no torch."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(root / file, framework="numpy") as opened:
            for name in opened.offset_keys():  # `keys` would sort them
                tensor = opened.get_slice(name)
                yield name, (tensor.get_dtype(), tuple(tensor.get_shape()))
    except SafetensorError as error:
        message = f"The safetensors library cannot open the written file: {error}."
        raise unreadable(SHARD_CORRUPT, message, file, fix=_FIX, cause="refused by the library") from None


def confirm_digests(intended: Mapping[str, str], on_disk: Mapping[str, str]) -> None:
    """Raise CheckpointError unless each of these files was read back with the sha256 that it was meant to have."""
    faults = []
    for name, digest in intended.items():
        if on_disk[name] != digest:
            message = "The written file does not have the bytes that were copied into it."
            data = {"expected": digest, "found": on_disk[name]}
            faults.append(Fault(RECEIPT_MISMATCH, message, name, fix=_FIX, fatal=True, cause="bad copy", data=data))
    if faults:
        raise CheckpointError(*faults)
