"""Which files came, went or changed. The weights' own files are left to their size and their modules."""

from collections.abc import Collection, Iterator

from gptqkit.formats import limits
from gptqkit.formats.containers.json_file import read_value
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.file_kinds import FileKind, kind_of
from gptqkit.formats.file_names import is_tool_file, is_usual_side_file, is_weights
from gptqkit.formats.sources.folder import File
from gptqkit.formats.tokenizer.stored import ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_JSON
from gptqkit.validators.baseline.records import Change, Gap, changed_value, loss_if
from gptqkit.validators.baseline.release import Release, describe
from gptqkit.validators.proof.side_files import flat_settings, same_bytes, same_content
from gptqkit.validators.proof.statements import differences
from gptqkit.validators.reports.words import size

_PASSED_OVER = (FileKind.WEIGHTS, FileKind.INDEX, FileKind.HIDDEN, FileKind.TOOL_FILE)
# What these say is compared by its meaning, elsewhere.
_COMPARED_BY_MEANING = (FileKind.FORM, FileKind.TOKENIZER, FileKind.GENERATION)
_READ_BY_LOADERS = (FileKind.TOKENIZER, FileKind.GENERATION, FileKind.SETTINGS)
_NOT_MISSED = (FileKind.OTHER_COPY, FileKind.TRAINING_STATE)
# transformers 5 saves what these hold in tokenizer.json and tokenizer_config.json.
_FOLDED_IN = (SPECIAL_TOKENS_MAP, ADDED_TOKENS, "vocab.json", "vocab.txt", "merges.txt")
# A card or a script is read. Of a larger file, which may be on the Hub, only the size is compared.
_MOST_BYTES_READ = 1 << 20


def differs(name: str, old: Release, new: Release) -> bool:
    """Whether a file is on one side only, or has other bytes."""
    before = old.folder.files.get(name)
    after = new.folder.files.get(name)
    return not (before and after and before.size == after.size and same_bytes(before, after))


def changed_files(old: Release, new: Release, kept: Collection[str] = ()) -> Iterator[Change | Gap]:
    """The files that differ. Those in `kept` stay where they are published, so their absence is no change."""
    for name in sorted(old.folder.files | new.folder.files):
        before = old.folder.files.get(name)
        after = new.folder.files.get(name)
        holder = new if after else old
        if name in kept or is_tool_file(name) or _is_own_weights(name, old) or _is_own_weights(name, new):
            continue
        kind = kind_of(name, holder.model)
        if kind in _PASSED_OVER:
            continue
        if before is None:
            yield Change("files", "neutral", name, f"{name} is new.", name)
        elif after is None:
            yield Change("files", loss_if(_is_missed(name, kind, new)), name, f"{name} is gone.", name)
        else:
            yield from _changed_content(before, after, kind)


def _is_own_weights(name: str, release: Release) -> bool:
    """Of a release that cannot be opened, any weights file at the top may be the model's."""
    if release.audit is None and name in release.folder.files:
        return is_weights(name) and "/" not in name
    return name in release.model.weight_files


def _is_missed(name: str, kind: FileKind, new: Release) -> bool:
    """Whether users lose anything with this file that no other comparison would report."""
    if kind is FileKind.FORM:
        return name == "config.json"
    if kind is FileKind.GENERATION:
        return name == "generation_config.json"  # a template may have moved
    if kind is FileKind.DOCUMENT:
        return is_usual_side_file(name) and not name.endswith(".csv")  # a card or a licence, but no log
    if name in _FOLDED_IN:
        return TOKENIZER_JSON not in new.folder.files
    return kind not in _NOT_MISSED


def _changed_content(before: File, after: File, kind: FileKind) -> Iterator[Change | Gap]:
    name = after.name
    is_json_for_loaders = kind in _READ_BY_LOADERS and name.endswith(".json")
    if kind in _COMPARED_BY_MEANING and not is_json_for_loaders:
        return
    most_bytes = limits.JSON_BYTES if is_json_for_loaders else _MOST_BYTES_READ
    if is_weights(name) or max(before.size, after.size) > most_bytes:
        if before.size != after.size:
            message = f"The size of {name} went from {size(before.size)} to {size(after.size)}."
            yield Change("files", "neutral", name, message, name, before.size, after.size)
    elif before.size == after.size and same_bytes(before, after):
        return
    elif is_json_for_loaders:
        yield from _changed_json(before, after, kind)
    elif not _says_the_same(before, after):
        yield Change("files", "neutral", name, f"The content of {name} changed.", name)


def _says_the_same(before: File, after: File) -> bool:
    try:
        return same_content(before, after)
    except CheckpointError:
        return False


def _changed_json(before: File, after: File, kind: FileKind) -> Iterator[Change | Gap]:
    """A file that loaders can no longer parse, or each setting that differs in a processor's config."""
    name = after.name
    try:
        was = read_value(before)
    except CheckpointError as error:
        if kind is FileKind.SETTINGS:
            yield Gap(name, f"The last release's copy cannot be read. {describe(error.faults[0])}")
        return
    try:
        now = read_value(after)
    except CheckpointError as error:
        yield Change("files", "loss", name, f"{name} can no longer be read. {error}", name)
        return
    if kind is FileKind.SETTINGS:
        # A setting that is no longer stated may have been the default.
        for _, key, left, right in differences({name: flat_settings(was)}, {name: flat_settings(now)}):
            yield changed_value("files", False, key, name, left, right)
