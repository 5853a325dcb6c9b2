"""Wording that every format shares."""

from collections.abc import Iterable, Sequence

from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Finding
from gptqkit.validators.proof.prover import Proof

VERDICT_COLUMNS = ("engine", "GPU", "TP", "verdict", "kernel", "TP sizes that work", "reason")


def printable(text: object) -> str:
    """Text from a checkpoint, with anything that a terminal, a log or XML would act on spelled out."""
    spelled = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
    return spelled.replace("##[", "##\\[")  # a command to CI runners, wherever it stands in a line


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if number >= unit), (1e3, "kB"))
    return f"{number / unit:,.1f} {name}"


def place(finding: Finding) -> str:
    return ": ".join(filter(None, (finding.file, finding.tensor)))


def outcome(ok: bool, findings: Iterable[Finding]) -> str:
    severities = [finding.severity for finding in findings]
    tally = ", ".join(count(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities)
    word = "failed" if not ok else "passed with warnings" if "warning" in severities else "passed"
    return f"{word} ({tally})" if tally else word


def proof_summary(proof: Proof) -> str:
    scope = (
        f"{count(proof.modules, 'module')} ({count(proof.weights, 'weight')}), {count(proof.tensors, 'other tensor')}"
    )
    scope += f" and {count(proof.settings, 'setting')}"
    if proof.verdict == "lossy":
        return f"Lossy: {count(len(proof.losses), 'module')} requantized, the rest unchanged. Compared {scope}."
    error = f" (largest error {proof.largest_error:.3g})" if proof.verdict == "equal after one rounding" else ""
    return f"{'Different' if proof.verdict == 'different' else f'Proved {proof.verdict}'}{error}: compared {scope}."


def verdict_row(verdict: Verdict) -> Sequence[str]:
    return (
        f"{verdict.engine} {verdict.version} ({verdict.version_from})",
        verdict.gpu,
        str(verdict.tp),
        verdict.status,
        ", ".join(verdict.kernels) or "-",
        ", ".join(map(str, verdict.working_tp)) or "none",
        verdict.reason or "",
    )
