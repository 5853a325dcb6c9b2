"""Recognise what a failed download leaves in place of a file."""

from gptqkit.formats.faults import unreadable
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.folder import File

PROBE_BYTES = 512


def refuse_failed_download(file: File, head: bytes, rule: Rule) -> None:
    """Raise if `head`, the file's first bytes, shows that it is not what its name says."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not file.size:
        raise unreadable(rule, "The file is empty.", file.name, fix="Download or copy it again.")
    if text.startswith(b"version https://git-lfs"):
        raise unreadable(
            rule,
            "The file is a Git LFS pointer, not the content it points to.",
            file.name,
            fix="Run `git lfs pull` in the clone, or fetch the repository with `hf download`.",
        )
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise unreadable(
            rule,
            "The file is an HTML or XML page, as saved from a login, error or preview address.",
            file.name,
            fix="Download it again with `hf download`, or from its /resolve/ address and not /blob/.",
        )
