"""Pieces of the terminal output. Every line passes through `printable` in the end."""

from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch

from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.explain import ExplainReport
from gptqkit.validators.findings import Finding, Report
from gptqkit.validators.inspect import InspectReport
from gptqkit.validators.reports import words
from gptqkit.validators.validate import ValidateReport
from gptqkit.validators.verify import VerifyReport


def render(report: Report) -> str:
    return "".join(words.printable(line) + "\n" for line in lines(report))


@singledispatch
def lines(report: Report) -> Iterator[str]:
    """Each kind of report registers its own."""
    yield from finding_lines(report.findings)


def finding_lines(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        yield f"{finding.severity}[{finding.rule}] {words.place(finding)}".rstrip()
        yield f"  {finding.message}"
        yield f"  fix: {finding.fix}"
        yield ""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def verdict_table(verdicts: Sequence[Verdict]) -> Iterator[str]:
    if verdicts:
        yield from table(words.VERDICT_COLUMNS[:-1], [words.verdict_row(verdict)[:-1] for verdict in verdicts])
        yield ""


@lines.register
def _validate(report: ValidateReport) -> Iterator[str]:
    for result in report.checkpoints:
        yield from finding_lines(result.findings)
        yield from verdict_table(result.verdicts)
        scope = f" Checked {words.count(result.modules, 'packed module')} ({result.layout}) and "
        scope += f"{words.count(result.tensors, 'other tensor')}."
        yield f"{result.source}: {words.outcome(result.ok, result.findings)}.{scope if result.layout else ''}"
        if result is not report.checkpoints[-1]:
            yield ""


@lines.register
def _verify(report: VerifyReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    for source, layout, rule in zip((report.a, report.b), report.layouts, report.zero_rules, strict=False):
        yield f"{source}: {layout}" + (f", zero rule {rule}" if rule else "")
    proof = report.proof
    if proof is None:
        yield "Not compared: a checkpoint cannot be read."
        return
    if proof.rewrites:
        yield "Rewrites found and checked: " + ", ".join(f"{kind} ({n:,})" for kind, n in proof.rewrites.items())
    if report.ok or proof.verdict == "different":
        yield words.proof_summary(proof)
    else:
        yield "Failed: the tensors match, but an engine would not read them so, or a receipt is untrue."


@lines.register
def _inspect(report: InspectReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    if report.layout is None:
        yield f"{report.source}: cannot be read."
        return
    yield report.source
    facts = [
        ("layout", report.layout + (f", zero rule {report.zero_rule}" if report.zero_rule else "")),
        ("producer", report.producer or "unknown"),
        ("architecture", report.architecture or "unknown"),
        ("size", words.size(report.bytes)),
        (
            "packed weights",
            f"{report.weights:,}" + (f" at {report.bits_per_weight} bits each" if report.weights else ""),
        ),
    ]
    yield from table(facts[0], facts[1:])
    yield ""
    rows = [
        (
            *map(str, (group.modules, group.bits, group.group_size)),
            "symmetric" if group.symmetric else "asymmetric",
            "act-order" if group.act_order else "in order",
            group.scale_dtype,
            ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in group.names)),
        )
        for group in report.groups
    ]
    if rows:
        yield from table(("modules", "bits", "group", "zero points", "rows", "scales", "names"), rows)
        yield ""
    yield from verdict_table(report.verdicts)
    yield from (f"  {verdict.engine}: {verdict.reason}" for verdict in report.verdicts if verdict.reason)
    yield "The codes were not read: `gptqkit validate` checks them. `gptqkit convert --for ENGINE` rewrites for one."


@lines.register
def _explain(report: ExplainReport) -> Iterator[str]:
    for rule in report.rules:
        yield f"{rule.name} ({rule.severity})"
        yield f"  {rule.explanation}"
        yield f"  fix: {rule.fix}"
        if rule is not report.rules[-1]:
            yield ""
