"""Present the result of `verify`."""

from collections.abc import Iterator

from gptqkit.validators.findings import passes
from gptqkit.validators.proof.records import Proof
from gptqkit.validators.reports.document import Block, Document, Section
from gptqkit.validators.verify import VerifyReport
from gptqkit.validators.views.parts import layout_as_read, proof_summary


def present_verify(report: VerifyReport) -> Document:
    """One section for the pair."""
    section = Section(
        title=f"{report.a} and {report.b}",
        ok=report.ok,
        findings=report.findings,
        note=_conclusion(report, report.proof) if report.proof else "",
        body=list(_body(report)),
    )
    return Document(report, [section])


def _body(report: VerifyReport) -> Iterator[Block]:
    # There are no layouts if either side could not be opened.
    readings = map(layout_as_read, report.layouts, report.zero_rules, report.ambiguous_zero_points)
    for source, reading in zip((report.a, report.b), readings, strict=False):
        yield f"{source}: {reading}"
    proof = report.proof
    if proof is None:
        yield "Not compared: a checkpoint cannot be read."
        return
    if proof.rewrites:
        rewrites = ", ".join(f"{kind} ({number:,})" for kind, number in proof.rewrites.items())
        yield f"Rewrites found and checked: {rewrites}"
    yield _conclusion(report, proof)


def _conclusion(report: VerifyReport, proof: Proof) -> str:
    """The proof's summary, unless that would say "Proved equal" of a pair that failed."""
    if report.ok or proof.verdict == "different":
        return proof_summary(proof)
    if not passes(report.findings):
        return "Failed: the tensors match, but an engine would not read them so, or a receipt is untrue."
    return "Failed under --strict: the tensors are equal, but there are warnings."
