"""`convert`: audit, plan, write, prove, publish."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gptqkit.converter.adapters.carry import confirm_carried, plan_carrying, with_adapter
from gptqkit.converter.destination import (
    check_apart_from_adapter,
    check_apart_from_inputs,
    check_destination,
    check_replaceable,
)
from gptqkit.converter.options import DEFAULT_SHARD_SIZE
from gptqkit.converter.output import lay_out_output
from gptqkit.converter.pipeline import write_and_prove
from gptqkit.converter.planner import make_plan
from gptqkit.converter.receipt import make_receipt
from gptqkit.converter.report import ConvertReport, Outcome, make_report
from gptqkit.converter.request import Request, parse_request
from gptqkit.converter.serving_check import confirm_serving, expect_serving
from gptqkit.converter.source import audit_source
from gptqkit.converter.staging import Staging, check_work_folder, flush
from gptqkit.formats.adapters.reader import find_adapter
from gptqkit.formats.containers.json_file import Json, dump
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import Source, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import system_errors
from gptqkit.validators.engines.dry_loads import shared_dry_loaders
from gptqkit.validators.engines.target import EngineOptions
from gptqkit.validators.requirements import Names


def convert(
    source: Source,
    destination: Source,
    *,
    to: str | None = None,
    engine: Names = None,
    gpu: Names = None,
    tp: int | Sequence[int] | None = None,
    expert_parallel: bool = False,
    engine_python: Source | None = None,
    dry_load: bool = True,
    dtype: str | None = None,
    act_order: str | None = None,
    adapter: Source | None = None,
    keep_channels: bool = False,
    rescale_from: Source | None = None,
    zero_rule: str | None = None,
    zero_format: str | None = None,
    ignore: Iterable[str] = (),
    revision: str | None = None,
    settings: Source | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    jobs: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> ConvertReport:
    """Repack `source` into the layout `to`, or rewrite it for `engine`, and prove the written files equal to it.

    One output serves on every `engine`, `gpu` and `tp` together. With neither `to` nor `engine`, the targets are those
    of `settings`, a gptqkit.toml or pyproject.toml.
    `adapter` is a PEFT adapter for `source`. It is carried through the rewrites into `destination`/adapter, and proved.
    An installed vLLM, or the one in `engine_python`, is asked to load the plan first, unless `dry_load` is false.
    A refusal or a failed proof is a report whose `ok` is false, and leaves no `destination`.
    Raises CannotRunError for a bad argument, a missing path or a full disk, and if `overwrite` would delete
    anything but a checkpoint.
    """
    with system_errors(), shared_dry_loaders():
        request = parse_request(
            destination,
            to=to,
            engine=engine,
            gpu=gpu,
            tp=tp,
            engine_options=EngineOptions(engine_python, dry_load, expert_parallel),
            dtype=dtype,
            act_order=act_order,
            adapter=adapter,
            keep_channels=keep_channels,
            settings=settings,
            rescale_from=rescale_from,
            zero_rule=zero_rule,
            zero_format=zero_format,
            ignore=ignore,
            max_shard_size=max_shard_size,
            overwrite=overwrite,
            dry_run=dry_run,
        )
        workers = Workers(jobs, progress)
        # What can be refused without the source comes first, since fetching that may take long.
        check_destination(request.destination, overwrite)
        check_work_folder(request.destination)
        adapter_folder = find_adapter(adapter) if adapter else None
        if adapter_folder:
            check_apart_from_adapter(request.destination, adapter_folder)
        folder = resolve(source, revision, headers_only=dry_run)
        check_apart_from_inputs(request.destination, folder, Path(rescale_from) if rescale_from else None)
        check_replaceable(request.destination, folder)
        return make_report(folder, request, _run(folder, adapter_folder, request, workers))


def _run(folder: Folder, adapter: Folder | None, request: Request, workers: Workers) -> Outcome:
    """Go through the stages until one refuses. The outcome keeps each one's record for the report."""
    outcome = Outcome()
    try:
        source = audit_source(folder, request, workers)
        outcome = replace(outcome, source=source)

        # Plan even for a source with errors, so that one run shows all that stands in the way.
        plan = make_plan(source, request)
        outcome = replace(outcome, plan=plan)
        source.watcher.stop_on_errors()
        if plan.refused or not source.is_whole:
            return outcome

        output = lay_out_output(source.model, plan, request, source.audit.receipt)
        carried = plan_carrying(adapter, source, plan, output.history, request) if adapter else None
        if carried:
            output = with_adapter(output, carried)
        serving = expect_serving(source, plan, request)
        outcome = replace(outcome, output=output, serving=serving, carried=carried)
        if request.dry_run:
            return replace(outcome, finished=True)

        with Staging(request.destination, request.overwrite) as staging:
            written = write_and_prove(source, plan, output, request, staging, workers)
            outcome = replace(outcome, written=written)
            source.confirm_sound()
            if written.proof.verdict == "different":
                return outcome

            if carried:
                carried = confirm_carried(carried, source.audit.model, staging.folder, plan, workers)
                outcome = replace(outcome, carried=carried)

            if serving:
                serving = confirm_serving(serving, staging.folder, plan, request, workers)
                outcome = replace(outcome, serving=serving)
                if not serving.may_be_published:
                    return outcome

            _publish(staging, folder, make_receipt(source.model, request, plan, output, written, carried))
        return replace(outcome, finished=True)
    except CheckpointError as error:
        return replace(outcome, stopped_by=error.faults)


def _publish(staging: Staging, source: Folder, receipt: Json) -> None:
    """Add the receipt, and give the output its name."""
    path = staging.folder / RECEIPT
    path.write_bytes(dump(receipt))
    flush(path)
    staging.publish(source)
