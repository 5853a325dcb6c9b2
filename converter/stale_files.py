"""Find the files that an earlier upload left in a repository, and that would override or mix with a new one."""

import re
from collections.abc import Collection, Iterable

from gptqkit.formats.file_names import WORKSPACE_FOLDER, is_settings, is_weights

# No loader reads these. Any other file beside the weights may be a loader's.
_HARMLESS = re.compile(
    r"""
    \..*                                                              # .gitattributes and its like
    | (readme | licen[cs]e | notice | copying | citation)[^.]*
    | .*[-_]licen[cs]e
    | .*\.(md | rst | txt | pdf | html | docx | bib | cff | ipynb)    # cards and papers
    | .*\.(png | jpe?g | gif | svg | webp | ico | mp4 | webm | mp3 | wav)
    | .*\.(csv | tsv | jsonl | log | sh | sarif)                      # how it was made, and how it did
    | .*results?\.json | trainer_state\.json | training_args\.bin | events\.out\..*
    | (example | demo | quantize | train | eval | convert | inference | run)\w*\.py
    """,
    re.VERBOSE | re.IGNORECASE,
)


def stale_files(on_hub: Iterable[str], pushed: Collection[str]) -> tuple[str, ...]:
    """The repository's files that the push does not replace, and that are not known to be harmless beside it."""
    model_folders = {""}
    for name in pushed:
        if is_weights(name):
            folder, _, _ = name.rpartition("/")
            model_folders.add(folder)
    return tuple(name for name in sorted(on_hub) if name not in pushed and not _is_harmless(name, model_folders))


def _is_harmless(name: str, model_folders: set[str]) -> bool:
    """`model_folders` are the top folder and those that get weights. Loaders of this model look in no other."""
    if is_settings(name) or name.startswith(WORKSPACE_FOLDER):
        return False
    folder, _, base_name = name.rpartition("/")
    if folder not in model_folders:
        return True
    return not is_settings(base_name) and _HARMLESS.fullmatch(base_name) is not None
