"""PyTorch pickles, opened without running anything in them."""

import pickle
import warnings
import zipfile
from typing import Any

from gptqkit.formats.containers.rules import PICKLE_UNSAFE, SHARD_CORRUPT
from gptqkit.formats.dtypes import BY_SAFETENSORS_NAME, DType, name_of
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CannotRunError, unreadable
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.tensor import StoredTensor, Tensor, computed_whole

_BY_TORCH_NAME = {f"torch.{name_of(dtype)}": dtype for dtype in BY_SAFETENSORS_NAME.values()}


def read_pickle(file: File) -> dict[str, Tensor]:
    refuse_failed_download(file, bytes(file.read(0, PROBE_BYTES)), SHARD_CORRUPT)
    if not isinstance(file, LocalFile):
        raise CannotRunError(f"{file.name} is a pickle, which has no header to read alone.", "Drop --headers-only.")
    file.keep_open()
    if _holds_plain_bytes(file):
        # Shapes and file offsets alone, so that the values stream like any other tensor's.
        outline = _load(file, "meta")
        if all(_offset(tensor) is not None and tensor.is_contiguous() for tensor in outline.values()):
            return {name: _stored(file, name, tensor) for name, tensor in outline.items()}
    return {name: _in_memory(file, name, tensor) for name, tensor in _load(file, "cpu").items()}


def _holds_plain_bytes(file: LocalFile) -> bool:
    try:
        with zipfile.ZipFile(file.path) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _load(file: LocalFile, device: str) -> dict[str, Any]:
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = torch.load(file.path, map_location=device, weights_only=True)
    except Exception as error:  # torch has no common class for a damaged file
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise unreadable(PICKLE_UNSAFE, "The pickle asks to run code that is not a tensor's.", file.name) from None
        cause = str(error).partition(".")[0] or type(error).__name__
        raise unreadable(SHARD_CORRUPT, f"The pickle is truncated or damaged ({cause}).", file.name) from None
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        for name, value in state.items()
    ):
        raise unreadable(FORMAT_UNSUPPORTED, "The pickle is not a mapping of names to tensors.", file.name)
    return state


def _offset(tensor: Any) -> int | None:
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return None if start is None else int(start + tensor.storage_offset() * tensor.element_size())


def _dtype(file: File, name: str, tensor: Any) -> DType:
    if str(tensor.dtype) not in _BY_TORCH_NAME:
        raise unreadable(FORMAT_UNSUPPORTED, f"The dtype {tensor.dtype} is unknown.", file.name, name)
    return _BY_TORCH_NAME[str(tensor.dtype)]


def _stored(file: File, name: str, tensor: Any) -> Tensor:
    stored = StoredTensor(_dtype(file, name, tensor), tuple(tensor.shape), file, _offset(tensor) or 0)
    if stored.offset + stored.nbytes > file.size:
        raise unreadable(SHARD_CORRUPT, "The tensor's data runs past the end of the file.", file.name, name)
    return stored


def _in_memory(file: File, name: str, tensor: Any) -> Tensor:
    import torch

    dtype, shape = _dtype(file, name, tensor), tuple(tensor.shape)
    return computed_whole(
        dtype,
        shape,
        file.name,
        lambda: tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(shape),
    )
