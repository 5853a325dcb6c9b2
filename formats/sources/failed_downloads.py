"""Recognise what a failed download leaves in place of a file."""

import codecs

from gptqkit.formats.faults import unreadable
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.folder import File

# How much of a file's start is enough to tell.
PROBE_BYTES = 512

_LFS_POINTER = b"version https://git-lfs"
_WEB_PAGES = (b"<!doctype", b"<html", b"<?xml", b"<head")


def refuse_failed_download(file: File, head: bytes, rule: Rule) -> None:
    """Raise a fault of `rule` if `head`, the file's first bytes, shows that it is not what its name says."""
    if not file.size:
        raise unreadable(rule, "The file is empty.", file.name, fix="Download or copy it again.", cause="empty")
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith(_LFS_POINTER):
        raise unreadable(
            rule,
            "The file is a Git LFS pointer, not the content it points to.",
            file.name,
            fix="Run `git lfs pull` in the clone, or fetch the repository with `hf download`.",
            cause="LFS pointer",
        )
    if text.startswith(_WEB_PAGES):
        raise unreadable(
            rule,
            "The file is an HTML or XML page, as saved from a login, error or preview address.",
            file.name,
            fix="Download it again with `hf download`, or from its /resolve/ address and not /blob/.",
            cause="web page",
        )
