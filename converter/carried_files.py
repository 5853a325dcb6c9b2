"""Choose the source's files that go along with the new weights, and name each that does not."""

from collections import defaultdict
from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from gptqkit.formats.faults import Fault
from gptqkit.formats.file_kinds import FileKind, classify_files
from gptqkit.formats.file_names import is_leftover, is_run_record
from gptqkit.formats.model import Model
from gptqkit.formats.sources.folder import File, Unlisted
from gptqkit.validators.rules.leaks import leaks_in
from gptqkit.validators.rules.publishing import CLUTTER_LEFT_OUT
from gptqkit.validators.rules.side_files import FILE_LEFT_OUT, adapter_misfits

# The output has its own, or needs none.
_SUPERSEDED = (FileKind.WEIGHTS, FileKind.FORM, FileKind.INDEX, FileKind.TOOL_FILE)
# Each completes "It is ...".
_REASONS = {
    FileKind.OTHER_COPY: "another copy of the model, which a loader could take for the new weights",
    FileKind.CLASHING_WEIGHTS: "unreadable or repeats names of the model's tensors, and some engines load every file",
    FileKind.TRAINING_STATE: "training state, which belongs to the weights as they were",
    FileKind.HIDDEN: "a hidden file, which may be private",
}
# A report shows only the first of more faults than this, so then one fault names all the files.
_NAMED_SINGLY = 3
_FIX_BY_COPYING = "If the model needs it, put the folder itself in its place and convert again."
_FIXES = {
    Unlisted.DANGLING_LINK: "Restore its target, or download the checkpoint again, and convert again.",
    Unlisted.LINK_TO_OUTSIDE: _FIX_BY_COPYING,
    Unlisted.LINK_LOOP: _FIX_BY_COPYING,
    Unlisted.BESIDE_ONE_FILE: "If the model needs it, convert the checkpoint's whole folder.",
}


class _Unfit(Enum):
    """Why a document that no loader reads should not be published. Each value completes "The file is ..."."""

    LEFTOVER = "a log or a tool's leftover, which no loader reads"
    PRIVATE_RECORD = "a record of an earlier run that holds a local path or a secret"


class CarriedFiles(NamedTuple):
    """The files to copy, by name, and what the user must know of these and of the rest."""

    copies: dict[str, File]
    warnings: list[Fault]


def carry_files(source: Model, rewrites: Collection[str], raw_output: bool) -> CarriedFiles:
    """Sort the source's files, for an output with these kinds of rewrite. `raw_output` is true of a workspace."""
    folder = source.folder
    kinds = classify_files(source)
    copies = {}
    left_out: dict[FileKind | Unlisted | _Unfit, list[str]] = defaultdict(list)
    for name, kind in kinds.items():
        # lmdeploy's own converter keeps the index, and nothing reads it there.
        is_kept_index = raw_output and kind is FileKind.INDEX
        if kind in _REASONS:
            left_out[kind].append(name)
        elif kind is FileKind.DOCUMENT and (unfit := _why_unfit(name, folder.files[name])):
            left_out[unfit].append(name)
        elif is_kept_index or kind not in _SUPERSEDED:
            copies[name] = folder.files[name]
    for name, unlisted in sorted(folder.unlisted.items()):
        left_out[unlisted].append(name)

    warnings = []
    for why, names in left_out.items():
        if len(names) > _NAMED_SINGLY:
            warnings.append(_left_out(names, why))
        else:
            warnings += [_left_out([name], why) for name in names]
    warnings += adapter_misfits(folder, kinds, rewrites)
    return CarriedFiles(copies, warnings)


def _why_unfit(name: str, document: File) -> _Unfit | None:
    """Why `upload --strict` would fail on this document, if it is one that the output can do without."""
    if is_leftover(name):
        return _Unfit.LEFTOVER
    if is_run_record(name) and any(leaks_in(name, document)):
        return _Unfit.PRIVATE_RECORD
    return None


def _left_out(names: list[str], why: FileKind | Unlisted | _Unfit) -> Fault:
    """The fault that names these files."""
    # Most quantizers leave a log, and nothing is lost with it.
    rule = CLUTTER_LEFT_OUT if why is _Unfit.LEFTOVER else FILE_LEFT_OUT
    reason = _REASONS[why] if isinstance(why, FileKind) else why.value
    fix = _FIXES.get(why) if isinstance(why, Unlisted) else None
    if len(names) == 1:
        message = f"{names[0]} was not copied, because it is {reason}."
    else:
        message = f"These were not copied, because each is {reason}: {', '.join(names)}."
    cause = why.name.lower().replace("_", " ")
    return Fault(rule, message, names[0], fix=fix, cause=cause, data={"files": names})
