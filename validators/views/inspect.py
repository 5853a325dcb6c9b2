"""Present the result of `inspect`."""

from collections.abc import Iterator, Sequence

from gptqkit.validators.engines.records import Remedy, Verdict
from gptqkit.validators.inspect import InspectReport, ModuleGroup
from gptqkit.validators.pasting import quoted
from gptqkit.validators.reports.document import BLANK_LINE, Block, Document, Section, Table, VerdictTable
from gptqkit.validators.reports.words import size
from gptqkit.validators.views.parts import layout_as_read, verdict_rows

_GROUP_HEADER = ("modules", "bits", "group", "zero points", "rows", "scales", "names")
_REMEDY_HEADER = ("engine", "convert cures it", "how exactly", "size", "command")


def present_inspect(report: InspectReport) -> Document:
    """One section: what the checkpoint is, its modules' settings, and each engine's verdict."""
    section = Section(
        title=report.source,
        root=report.source,
        ok=report.ok,
        findings=report.findings,
        verdicts=verdict_rows(report.verdicts),
        body=list(_body(report)),
    )
    return Document(report, [section])


def _body(report: InspectReport) -> Iterator[Block]:
    if report.layout is None:
        yield f"{report.source}: cannot be read."
        return
    yield report.source
    yield _facts(report)
    yield BLANK_LINE
    if report.groups:
        yield Table([_group_row(group) for group in report.groups], header=_GROUP_HEADER)
        yield BLANK_LINE
    yield from _verdicts(report.verdicts)
    yield f"The packed codes were not read. `gptqkit validate {quoted(report.source)}` checks them."


def _verdicts(verdicts: Sequence[Verdict]) -> Iterator[Block]:
    """Each engine's verdict. Below them stand the reasons, and what `convert` can do about each."""
    yield VerdictTable(verdict_rows(verdicts))
    refusing = [verdict for verdict in verdicts if verdict.status in ("refused", "silently wrong")]
    if refusing:
        yield Table([row for verdict in refusing for row in _remedy_rows(verdict)], header=_REMEDY_HEADER)
        yield BLANK_LINE
    reasons = [(verdict.engine, verdict.reason) for verdict in verdicts if verdict.reason]
    if reasons:
        yield Table(reasons, header=("engine", "why"))
        yield BLANK_LINE


def _remedy_rows(verdict: Verdict) -> list[list[str]]:
    if not verdict.remedies:
        return [[verdict.engine, "no", "-", "-", "-"]]
    return [_remedy_row(verdict.engine, remedy) for remedy in verdict.remedies]


def _remedy_row(engine: str, remedy: Remedy) -> list[str]:
    cures = "yes" if remedy.status == "served" else "unknown"
    return [engine, cures, remedy.exactness, size(remedy.bytes), remedy.command]


def _facts(report: InspectReport) -> Table:
    weights = f"{report.weights:,}"
    if report.weights:
        weights += f" at {report.bits_per_weight} bits each"
    return Table(
        [
            ("layout", layout_as_read(report.layout, report.zero_rule, report.ambiguous_zero_points)),
            ("producer", report.producer or "unknown"),
            ("architecture", report.architecture or "unknown"),
            ("size", size(report.bytes)),
            ("packed weights", weights),
        ]
    )


def _group_row(group: ModuleGroup) -> list[str]:
    projections = dict.fromkeys(name.split(".")[-1] for name in group.names)
    return [
        str(group.modules),
        str(group.bits),
        str(group.group_size),
        "symmetric" if group.symmetric else "asymmetric",
        "act-order" if group.act_order else "in order",
        group.scale_dtype,
        ", ".join(projections),
    ]
