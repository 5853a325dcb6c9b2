"""Wording that the formats and the commands' views share."""

from collections.abc import Iterable

from gptqkit.validators.findings import Finding
from gptqkit.validators.rules.skipped import CHECK_SKIPPED


def printable(value: object) -> str:
    """Text from a checkpoint, with anything that a terminal, a log or XML would act on spelled out."""
    text = str(value)
    if not text.isprintable():
        text = "".join(_spell_out(character) for character in text)
    # CI runners take "##[" for a command, wherever it stands in a line.
    return text.replace("##[", "##\\[")


def _spell_out(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def count(number: int, noun: str) -> str:
    """As in "1 module" and "1,024 modules"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def any_of(choices: Iterable[object]) -> str:
    """As in "1, 2 or 4"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def size(byte_count: float) -> str:
    """As in "1.5 GB", in decimal units."""
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.1f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:,.1f} MB"
    return f"{byte_count / 1e3:,.1f} kB"


def place(finding: Finding) -> str:
    """The file and the tensor, as far as the finding has them."""
    return ": ".join(part for part in (finding.file, finding.tensor) if part)


def one_line(finding: Finding) -> str:
    """The finding's tensor, message and fix, for formats that give its file and rule in fields of their own."""
    line = f"{finding.message} Fix: {finding.fix}"
    if finding.tensor:
        line = f"{finding.tensor}: {line}"
    return printable(line)


def has_skips(findings: Iterable[Finding]) -> bool:
    """Whether the findings say that some check could not run."""
    return any(finding.rule == CHECK_SKIPPED.name for finding in findings)


def outcome(ok: bool, findings: Iterable[Finding]) -> str:
    """As in "passed" and "failed (1 error, 2 warnings)"."""
    severities = [finding.severity for finding in findings]
    if not ok:
        result = "failed"
    elif "warning" in severities:
        result = "passed with warnings"
    else:
        result = "passed"
    tally = [count(severities.count(severity), severity) for severity in ("error", "warning") if severity in severities]
    if not tally:
        return result
    return f"{result} ({', '.join(tally)})"
