"""Terminal output for the commands that write."""

from collections.abc import Iterator

from gptqkit.converter.convert import ConvertReport
from gptqkit.converter.demo import DemoReport
from gptqkit.converter.upload import UploadReport
from gptqkit.validators.reports import words
from gptqkit.validators.reports.text import finding_lines, lines, table, verdict_table

_LOSSES_SHOWN = 10


@lines.register
def _convert(report: ConvertReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    if not report.ok:
        if report.choices:
            rows = [(f"--act-order {x.act_order}", words.size(x.bytes), x.cost) for x in report.choices]
            yield from table(("choice", "size", "result"), rows)
            yield ""
        yield f"Refused: nothing was written to {report.destination}."
        return
    rule = f", zero rule {report.zero_rule}" if report.zero_rule else ""
    yield f"Source:  {report.source} ({report.source_layout}{rule}, {words.size(report.source_bytes)})"
    verb = "Planned:" if report.dry_run else "Wrote:  "
    yield f"{verb} {report.destination} ({report.layout}, {words.size(report.output_bytes)})"
    yield from (f"  {rewrite.kind}: {rewrite.detail} ({rewrite.count:,})" for rewrite in report.rewrites)
    if report.reused_shards:
        yield f"Kept {words.count(report.reused_shards, 'shard')} from an interrupted run, and proved them again."
    if report.proof:
        losses = report.proof.losses
        if losses:
            rows = [(x.module, f"{x.relative_error:.3%}", f"{x.largest_error:.3g}") for x in losses[:_LOSSES_SHOWN]]
            yield from table(("module", "relative error", "largest error"), rows)
        if losses[_LOSSES_SHOWN:]:
            yield f"  and {len(losses) - _LOSSES_SHOWN:,} smaller ones, all listed in gptqkit.json"
        yield words.proof_summary(report.proof)
    else:
        yield "Dry run: nothing was written, and the codes were not read."
    if report.verdict:
        yield ""
        yield from verdict_table([report.verdict])
        if report.already_served:
            yield f"Nothing needed rewriting: {report.verdict.engine} already serves the source as it is."
        yield f"Serve it with: {report.command}"
    if report.loaded_by:
        yield "Loaded by:"
        yield from (f"  {line}" for line in report.loaded_by)


@lines.register
def _upload(report: UploadReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    yield from verdict_table(report.verdicts)
    files = f"{words.count(len(report.files), 'file')} ({words.size(sum(file.size for file in report.files))})"
    if report.url is None and report.ok:
        yield from table(("file", "size"), [(file.name, words.size(file.size)) for file in report.files])
        yield f"Dry run: {report.source} {words.outcome(True, report.findings)}. {files} would go to {report.repo_id}."
    elif report.url is None:
        yield f"{report.source}: {words.outcome(False, report.findings)}. Nothing was uploaded."
    else:
        yield f"Uploaded {files}: {report.url}"
        yield "The Hub's sizes and checksums match." if report.ok else "The Hub's copy is not the local one."


@lines.register
def _demo(report: DemoReport) -> Iterator[str]:
    yield from finding_lines(report.findings)
    yield "1. Made a small 4-bit GPTQ Llama, converted it, and read each output back:"
    for conversion in report.conversions:
        result = words.proof_summary(conversion.proof) if conversion.proof else "Refused."
        yield f"  {conversion.layout or '':10} {result}"
    if report.damage:
        yield f"2. Flipped one bit of {report.damaged_tensor}, removed the checksums, and verified:"
        yield from (f"  {x.severity}[{x.rule}] {x.tensor}: {x.message}" for x in report.damage.findings)
    yield "The damage was caught. Next: gptqkit inspect YOUR_CHECKPOINT" if report.ok else "The demo failed."
