"""Tell a checkpoint's own files, which --overwrite may replace, from whatever else the user keeps in its folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.containers.json_file import Json
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.file_names import INDEX_SUFFIX, WORKSPACE_FOLDER, is_settings, is_usual_side_file
from gptqkit.formats.receipt import RECEIPT, read_receipt, sha256_of
from gptqkit.formats.sources.folder import Folder, LocalFile
from gptqkit.formats.sources.suffixes import SAFETENSORS_SUFFIX

_WEIGHTS = re.compile(r"(?P<stem>[^/]+?)(-\d+-of-\d+)?\.(safetensors|bin|pt|pth)")
# What transformers, Mistral and AutoGPTQ call a model's weights.
_USUAL_STEM = re.compile(r"model|pytorch_model|consolidated(\.\d+)?|gptq_model-\d+bit(--?\d+g)?")
# Tools make these by themselves, and make them again.
_DISPOSABLE = re.compile(r"\.cache/huggingface/.*|(.*/)?(__pycache__/[^/]*\.pyc|\.DS_Store)")


def files_under(folder: Path, prefix: str = "") -> Iterator[str]:
    """The name of everything under a folder that is no folder itself. A link is listed, and never followed."""
    with os.scandir(folder / prefix) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from files_under(folder, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def receipted_files(folder: Path) -> Json:
    """What the folder's receipt says of each file that gptqkit wrote. Empty if it has no receipt that can be read."""
    if not (folder / RECEIPT).is_file():
        return {}
    try:
        receipt = read_receipt(Folder(str(folder), {RECEIPT: LocalFile(folder / RECEIPT, RECEIPT)}))
    except CheckpointError:
        return {}
    return dict(receipt["files"]) if receipt else {}


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder itself holds a model, or what is left of an output of gptqkit."""
    if receipted_files(folder) or (folder / WORKSPACE_FOLDER / "weights").is_dir():
        return True
    return bool(_model_weights(os.listdir(folder)))


def foreign_files(folder: Path, source: Folder | None) -> list[str]:
    """The files that would be lost with a checkpoint's folder: neither its own, nor copies of the source's."""
    names = sorted(files_under(folder))
    if receipted := receipted_files(folder):
        own = _written_by_gptqkit(folder, names, receipted)
    else:
        own = _saved_by_a_producer(names, source)
    others = [name for name in names if name not in own and not _DISPOSABLE.fullmatch(name)]
    return [name for name in others if not _is_copy(folder / name, name, source)]


def _written_by_gptqkit(folder: Path, names: list[str], receipted: Json) -> set[str]:
    """The receipt's files. Weights and settings count even when changed, so that a damaged output can be made anew."""
    listed = [name for name in names if name in receipted]
    own = {RECEIPT, *_model_weights(listed)}
    for name in listed:
        if is_settings(name) or name.startswith(WORKSPACE_FOLDER) or _is_unchanged(folder / name, receipted[name]):
            own.add(name)
    return own


def _saved_by_a_producer(names: list[str], source: Folder | None) -> set[str]:
    """The weights and side files of a checkpoint that has no receipt."""
    side_files = {name for name in names if is_usual_side_file(name) or name.startswith(WORKSPACE_FOLDER)}
    if source is not None:
        # Producers add JSON files of their own. One that the source has too is of that kind, and the output gets it.
        side_files |= {name for name in names if name.endswith(".json") and "/" not in name and name in source.files}
    return side_files | _model_weights(names)


def _model_weights(names: list[str]) -> set[str]:
    """The files, with their index, that hold the folder's one model. An adapter or a second model is not among them."""
    by_stem: dict[str, set[str]] = {}
    for name in names:
        match = _WEIGHTS.fullmatch(name.removesuffix(INDEX_SUFFIX))
        if match and not name.startswith("adapter"):
            by_stem.setdefault(match["stem"], set()).add(name)

    usual = [files for stem, files in by_stem.items() if _USUAL_STEM.fullmatch(stem)]
    if usual:
        return set().union(*usual)
    if len(by_stem) != 1:
        return set()
    # Weights under a name of their own count only beside their config. Any program may keep config.json and a .bin.
    (files,) = by_stem.values()
    has_safetensors = any(name.endswith(SAFETENSORS_SUFFIX) for name in files)
    if any(name in names for name in QUANTIZATION_FILES) or (has_safetensors and "config.json" in names):
        return files
    return set()


def _is_unchanged(path: Path, entry: Json) -> bool:
    if not path.is_file():
        return False
    file = LocalFile(path, path.name)
    return file.size == entry.get("size") and sha256_of(file) == entry.get("sha256")


def _is_copy(path: Path, name: str, source: Folder | None) -> bool:
    """Whether the source has the same content under the same name."""
    original = source.files.get(name) if source else None
    if original is None or not path.is_file() or path.stat().st_size != original.size:
        return False
    return sha256_of(LocalFile(path, name)) == sha256_of(original)
