"""PyTorch pickles, opened without running anything in them. gptqkit writes none."""

import pickle
import warnings
import zipfile
from typing import Any, TypeAlias

from gptqkit.formats.containers.rules import PICKLE_UNSAFE, SHARD_CORRUPT
from gptqkit.formats.dtypes import BY_SAFETENSORS_NAME, Array, DType, name_of
from gptqkit.formats.faults import FORMAT_UNSUPPORTED, CannotRunError, CheckpointError, unreadable
from gptqkit.formats.sources.failed_downloads import PROBE_BYTES, refuse_failed_download
from gptqkit.formats.sources.folder import File, LocalFile
from gptqkit.formats.tensor import StoredTensor, Tensor, computed_whole

TorchTensor: TypeAlias = Any  # torch is slow to import, so only the functions that need it do

_BY_TORCH_NAME = {f"torch.{name_of(dtype)}": dtype for dtype in BY_SAFETENSORS_NAME.values()}


def read_pickle(file: File) -> dict[str, Tensor]:
    """List a pickle's tensors. Their values stay on disk if they lie there as plain rows, and else are loaded."""
    refuse_failed_download(file, bytes(file.read(0, PROBE_BYTES)), SHARD_CORRUPT)
    if not isinstance(file, LocalFile):
        raise CannotRunError(f"{file.name} is a pickle, which has no header to read alone.", "Drop `--headers-only`.")
    file.keep_open()
    if _is_uncompressed_zip(file):
        # On the meta device, torch reads shapes and file offsets alone.
        outline = _load(file, "meta")
        if all(_lies_as_plain_rows(tensor) for tensor in outline.values()):
            return {name: _on_disk(file, name, tensor) for name, tensor in outline.items()}
    return {name: _in_memory(file, name, tensor) for name, tensor in _load(file, "cpu").items()}


def _is_uncompressed_zip(file: LocalFile) -> bool:
    """Whether the file is in torch's present format, and has not been zipped again."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except zipfile.BadZipFile:
        return False


def _load(file: LocalFile, device: str) -> dict[str, TorchTensor]:
    """The pickle's state dict, through torch's restricted unpickler."""
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = torch.load(file.path, map_location=device, weights_only=True)
    except Exception as error:  # torch has no common class for a damaged file
        raise _explain_failure(file, error) from None
    # A training checkpoint nests the weights.
    if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
        state = state["state_dict"]
    if not _is_state_dict(state):
        message = "The pickle is not a mapping of names to tensors."
        raise unreadable(FORMAT_UNSUPPORTED, message, file.name, cause="not a state dict")
    return dict(state)


def _explain_failure(file: File, error: Exception) -> CheckpointError:
    # torch raises one class for code and for damage. Only its text, which names the opcode, tells them apart.
    if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
        return unreadable(PICKLE_UNSAFE, "The pickle asks to run code that is not a tensor's.", file.name, cause="code")
    first_sentence, _, _ = str(error).partition(".")
    message = f"The pickle is truncated or damaged ({first_sentence or type(error).__name__})."
    return unreadable(SHARD_CORRUPT, message, file.name, cause="damaged pickle")


def _is_state_dict(state: object) -> bool:
    """Whether this maps names to ordinary tensors, and not to sparse ones or anything else."""
    import torch

    if not isinstance(state, dict):
        return False
    return all(
        isinstance(name, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
        for name, value in state.items()
    )


def _storage_offset_in_file(tensor: TorchTensor) -> int | None:
    """Where a meta tensor's storage begins in the file, if this release of torch has noted it."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def _lies_as_plain_rows(tensor: TorchTensor) -> bool:
    return _storage_offset_in_file(tensor) is not None and bool(tensor.is_contiguous())


def _on_disk(file: File, name: str, tensor: TorchTensor) -> Tensor:
    """A tensor that streams from the file, like one of safetensors."""
    # Several tensors may be views of one storage.
    offset = _storage_offset_in_file(tensor) + tensor.storage_offset() * tensor.element_size()
    stored = StoredTensor(_dtype(file, name, tensor), tuple(tensor.shape), file, int(offset))
    if stored.offset + stored.nbytes > file.size:
        message = "The tensor's data runs past the end of the file."
        raise unreadable(SHARD_CORRUPT, message, file.name, name, cause="past the end")
    return stored


def _in_memory(file: File, name: str, tensor: TorchTensor) -> Tensor:
    """A tensor whose values torch has loaded."""
    import torch

    dtype = _dtype(file, name, tensor)
    shape = tuple(tensor.shape)

    def values() -> Array:
        # By way of bytes, since NumPy has no bfloat16 for torch to convert to.
        flat = tensor.detach().contiguous().reshape(-1)
        as_bytes: Array = flat.view(torch.uint8).numpy()
        return as_bytes.view(dtype).reshape(shape)

    return computed_whole(dtype, shape, file.name, values)


def _dtype(file: File, name: str, tensor: TorchTensor) -> DType:
    torch_name = str(tensor.dtype)
    if torch_name not in _BY_TORCH_NAME:
        message = f"The dtype {torch_name} is unknown."
        data = {"dtype": torch_name}
        raise unreadable(FORMAT_UNSUPPORTED, message, file.name, name, cause="unknown dtype", data=data)
    return _BY_TORCH_NAME[torch_name]
