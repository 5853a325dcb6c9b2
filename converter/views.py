"""Present the results of the commands that write: `convert`, `upload` and `demo`."""

from collections.abc import Iterator, Sequence

from gptqkit.converter.adapters.record import CarriedAdapter
from gptqkit.converter.demo import DemoReport
from gptqkit.converter.plan import all_served
from gptqkit.converter.report import ConvertReport
from gptqkit.converter.upload import UploadReport
from gptqkit.formats.receipt import RECEIPT
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.proof.records import Loss
from gptqkit.validators.reports.document import BLANK_LINE, Block, Document, Section, Table, VerdictTable
from gptqkit.validators.reports.words import count, has_skips, outcome, size
from gptqkit.validators.views.baseline import baseline_summary
from gptqkit.validators.views.parts import layout_as_read, proof_summary, verdict_rows

_LOSSES_SHOWN = 10


def present_convert(report: ConvertReport) -> Document:
    """One section: what was written, its proof and how to load it, or else the refusal."""
    if report.ok:
        body = [*_what_was_written(report), *_what_was_proved(report), *_how_to_load(report)]
        body += [*_how_to_load_adapter(report), *_skips(report)]
    else:
        body = list(_refusal(report))
    section = Section(
        title=report.source,
        root=report.source,
        ok=report.ok,
        findings=report.findings,
        note=proof_summary(report.proof) if report.proof else "",
        verdicts=verdict_rows(report.verdicts),
        body=body,
    )
    return Document(report, [section])


def _skips(report: ConvertReport | UploadReport) -> Iterator[Block]:
    if has_skips(report.findings):
        yield f"Some checks of {report.source} were skipped: `check-skipped`, above, says which."


def _refusal(report: ConvertReport) -> Iterator[Block]:
    if report.choices:
        rows = [(f"--act-order {choice.act_order}", size(choice.bytes), choice.cost) for choice in report.choices]
        yield Table(rows, header=("choice", "size", "result"))
        yield BLANK_LINE
    yield f"Refused: nothing was written to {report.destination}."


def _what_was_written(report: ConvertReport) -> Iterator[Block]:
    source_layout = layout_as_read(report.source_layout, report.zero_rule, report.ambiguous_zero_points)
    yield f"Source:  {report.source} ({source_layout}, {size(report.source_bytes)})"
    verb = "Planned:" if report.dry_run else "Wrote:"
    yield f"{verb:8} {report.destination} ({report.layout}, {size(report.output_bytes)})"
    for rewrite in report.rewrites:
        yield f"  {rewrite.kind}: {rewrite.detail} (in {count(rewrite.count, 'place')})"
    if report.adapter:
        yield from _adapter_lines(report.adapter)
    if report.reused_shards:
        yield f"Kept {count(report.reused_shards, 'shard')} from an interrupted run, and proved them again."


def _adapter_lines(adapter: CarriedAdapter) -> Iterator[Block]:
    yield f"Adapter: {adapter.source} to {adapter.destination} ({count(adapter.tensors, 'tensor')})"
    if adapter.changed:
        yield f"  {count(adapter.changed, 'tensor')} changed with the MLPs' hidden channels"
    if adapter.renamed:
        yield f"  {count(adapter.renamed, 'module')} renamed with the model's"
    if not adapter.changed and not adapter.renamed:
        yield "  unchanged, since no rewrite touches its modules"


def _what_was_proved(report: ConvertReport) -> Iterator[Block]:
    if report.proof is None:
        yield "Dry run: nothing was written, and the codes were not read."
        return
    if report.proof.losses:
        yield from _largest_losses(report.proof.losses)
    yield proof_summary(report.proof)
    if report.adapter and report.adapter.proof:
        proof = report.adapter.proof
        compared = f"{count(proof.tensors, 'tensor')} of {count(proof.modules, 'module')}"
        yield f"The carried adapter is proved {proof.verdict}: {compared}, read back and compared with the original."


def _largest_losses(losses: Sequence[Loss]) -> Iterator[Block]:
    """The head of a proof's list of losses, which has the largest first."""
    rows = [(loss.module, f"{loss.relative_error:.3%}", f"{loss.largest_error:.3g}") for loss in losses[:_LOSSES_SHOWN]]
    yield Table(rows, header=("module", "relative error", "largest error"))
    if len(losses) > _LOSSES_SHOWN:
        yield f"  and {len(losses) - _LOSSES_SHOWN:,} smaller ones, all listed in {RECEIPT}"


def _how_to_load(report: ConvertReport) -> Iterator[Block]:
    if report.verdicts:
        yield BLANK_LINE
        yield VerdictTable(verdict_rows(report.verdicts))
        if report.already_served and all_served(report.verdicts):
            engines = " and ".join(dict.fromkeys(verdict.engine for verdict in report.verdicts))
            yield f"Nothing needed rewriting: the source is already served as it is, by {engines}."
        yield from dict.fromkeys(map(_serve_line, report.verdicts, report.commands))
    if report.loaded_by:
        yield "Loaded by:"
        for loader in report.loaded_by:
            yield f"  {loader}"


def _how_to_load_adapter(report: ConvertReport) -> Iterator[Block]:
    adapter = report.adapter
    if adapter is None or adapter.vllm_flags is None:
        return
    if any(adapter.vllm_flags in command for command in report.commands):
        yield f'A request gets the adapter by asking for the model "{adapter.name}".'
    elif not report.commands:
        yield f"Where vLLM serves the output, `{adapter.vllm_flags}` adds the adapter."


def _serve_line(verdict: Verdict, command: str) -> str:
    lead = "Try it with" if verdict.status == "unknown" else "Serve it with"
    return f"{lead}: {command}"


def present_upload(report: UploadReport) -> Document:
    """One section: the engines' verdicts, what changed, and what went to the Hub or would go."""
    verdicts = verdict_rows(report.verdicts)
    changes = baseline_summary(report.baseline)
    section = Section(
        title=report.source,
        root=report.source,
        ok=report.ok,
        findings=report.findings,
        note=" ".join(changes),
        verdicts=verdicts,
        body=[VerdictTable(verdicts), *changes, *_what_was_uploaded(report), *_skips(report)],
    )
    return Document(report, [section])


def _what_was_uploaded(report: UploadReport) -> Iterator[Block]:
    total_bytes = sum(file.size for file in report.files)
    files = f"{count(len(report.files), 'file')} ({size(total_bytes)})"
    checks = outcome(report.ok, report.findings)
    if report.url is not None:
        yield f"Uploaded {files}: {report.url}"
        if report.stale:
            yield f"Deleted {count(len(report.stale), 'stale file')} in the same commit: {', '.join(report.stale)}"
        yield "The Hub's sizes and checksums match." if report.ok else "The Hub's copy is not the local one."
    elif report.ok:
        yield Table([(file.name, size(file.size)) for file in report.files], header=("file", "size"))
        yield f"Dry run: {report.source} {checks}. {files} would go to {report.repo_id}."
    else:
        if report.stale:
            yield f"`--delete-stale` would delete from {report.repo_id}: {', '.join(report.stale)}"
        yield f"{report.source}: {checks}. Nothing was uploaded."


def present_demo(report: DemoReport) -> Document:
    """One section that tells the demo's steps."""
    section = Section(title="gptqkit", ok=report.ok, findings=report.findings, body=list(_demo_steps(report)))
    return Document(report, [section])


def _demo_steps(report: DemoReport) -> Iterator[Block]:
    yield "1. Made a small 4-bit GPTQ Llama, converted it, and read each output back:"
    for conversion in report.conversions:
        layout = conversion.layout or ""
        result = proof_summary(conversion.proof) if conversion.proof else "Refused."
        yield f"  {layout:10} {result}"
    if report.damage:
        yield f"2. Flipped one bit of {report.damaged_tensor}, removed the checksums, and verified:"
        for finding in report.damage.findings:
            yield f"  {finding.severity}[{finding.rule}] {finding.tensor}: {finding.message}"
    if report.ok:
        yield "The damage was caught. Next, try a checkpoint of your own, as in `gptqkit inspect ./model`."
    else:
        yield "The demo failed."
