"""`convert`: audit, plan, stream, prove, publish."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gptqkit import __version__
from gptqkit.converter.pipeline import Output, Pipeline, side_files
from gptqkit.converter.plan import ACT_ORDER_MODES, Choice, Plan, plan_engine, plan_layout
from gptqkit.converter.rewrites import floats, tidy
from gptqkit.converter.rewrites.draft import Draft, Rewrite
from gptqkit.converter.rewrites.rescale import read_exponents, rescale
from gptqkit.converter.shards import DEFAULT_SHARD_SIZE, lay_out, parse_size
from gptqkit.converter.staging import Staging, check_destination, flush
from gptqkit.formats import receipt
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.json_file import dump
from gptqkit.formats.dtypes import FLOATS, DType
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault, errors_among
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.rule import Cure, Rule
from gptqkit.formats.sources.folder import Folder, open_folder
from gptqkit.formats.sources.hub import Source, is_remote, resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import check_choice, read_options, system_errors
from gptqkit.validators.engines.profile import quoted
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import PROFILES, Verdict, judge, parse_target
from gptqkit.validators.findings import Report, as_json, in_place_order, rules_named, to_findings
from gptqkit.validators.legacy_audit import Audit
from gptqkit.validators.proof.prover import Proof
from gptqkit.validators.proof.rules import LOSSY_CONVERSION
from gptqkit.validators.rules.corrected import LABEL_CORRECTED, corrected
from gptqkit.validators.rules.groups import ZERO_AMBIGUOUS
from gptqkit.validators.rules.quantization_config import (
    CONFIG_MISSING,
)
from gptqkit.validators.verify import claims


@dataclass(frozen=True, kw_only=True)
class ConvertReport(Report):
    """`written` is whether `destination` now holds the output. Sizes are in bytes."""

    source: str
    destination: str
    written: bool = False
    dry_run: bool = False
    source_layout: str | None = None
    layout: str | None = None
    zero_rule: str | None = None
    rewrites: tuple[Rewrite, ...] = ()
    choices: tuple[Choice, ...] = ()
    source_bytes: int = 0
    output_bytes: int = 0
    reused_shards: int = 0
    proof: Proof | None = None
    verdict: Verdict | None = None
    already_served: bool = False
    loaded_by: tuple[str, ...] = ()
    command: str | None = None


def convert(
    source: Source,
    destination: Source,
    *,
    to: str | None = None,
    engine: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    dtype: str | None = None,
    act_order: str | None = None,
    rescale_from: Source | None = None,
    zero_rule: str | None = None,
    zero_format: str | None = None,
    ignore: Iterable[str] = (),
    revision: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    jobs: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> ConvertReport:
    """Repack `source` into the layout `to`, or rewrite it for `engine`, and prove the written files equal to it.

    A refusal or a failed proof is a report whose `ok` is false, and leaves no `destination`.
    Raises CannotRunError for a bad argument, a missing path or a full disk.
    """
    if (to is None) == (engine is None):
        raise CannotRunError("Exactly one of --to and --for is needed.", "For example, --to marlin or --for vllm.")
    check_choice("--to", to, LAYOUTS)
    check_choice("--dtype", dtype, FLOATS)
    check_choice("--act-order", act_order, ACT_ORDER_MODES)
    if to and (gpu or act_order):
        raise CannotRunError("--gpu and --act-order go with --for, not --to.", "Drop them, or name an engine.")
    if to == "turbomind" and dtype not in (None, "float16"):
        raise CannotRunError("A TurboMind workspace is always float16.", "Drop --dtype.")
    if tp is not None and tp < 1:
        raise CannotRunError(f"--tp is {tp}.", "Give 1 or more.")
    target = parse_target(engine, gpu, tp) if engine else None
    if act_order == "plugin" and target and not target.engine.startswith("vllm"):
        raise CannotRunError("The plugin is for vLLM.", "Use --act-order dense, or --for vllm.")
    options, workers, ignored = read_options(zero_rule, zero_format), Workers(jobs, progress), rules_named(ignore)
    with system_errors():
        exponents = read_exponents(Path(rescale_from)) if rescale_from else {}
        cast_to, shard_bytes = FLOATS.get(dtype or ""), parse_size(max_shard_size)
        request = _Request(to, target, tp or 1, cast_to, act_order, exponents, ignored, shard_bytes)
        check_destination(Path(destination), None, overwrite)
        folder = resolve(source, revision, headers_only=dry_run)
        check_destination(Path(destination), folder, overwrite)
        conversion = _Conversion(
            folder, Path(destination), request, replace(options, headers_only=is_remote(folder)), workers
        )
        return conversion.run(overwrite, dry_run)


@dataclass(frozen=True)
class _Request:
    layout: str | None
    target: Target | None
    tp: int
    dtype: DType | None
    act_order: str | None
    exponents: dict[str, dict[int, int]]
    ignored: frozenset[Rule]
    max_shard_bytes: int

    @property
    def corrects_labels(self) -> bool:
        return self.layout in (None, "gptq", "gptq-v2")


class _RefusedError(Exception):
    """The reasons are already among the conversion's faults."""


class _Conversion:
    def __init__(
        self, folder: Folder, destination: Path, request: _Request, options: ReadOptions, workers: Workers
    ) -> None:
        self.folder, self.destination, self.request, self.options, self.workers = (
            folder,
            destination,
            request,
            options,
            workers,
        )
        self.report = ConvertReport(ok=False, source=folder.title, destination=str(destination))
        self.source_faults: list[Fault] = []
        self.faults: list[Fault] = []
        self._screened = 0

    def run(self, overwrite: bool, dry_run: bool) -> ConvertReport:
        finished = False
        try:
            audit = Audit(self.folder, self.options, self.workers, True)
            self.source_faults = audit.faults
            receipt_tasks = audit.receipt_tasks()
            plan, output = self._plan(audit)
            if not dry_run:
                with Staging(self.destination, overwrite) as staging:
                    pipeline = Pipeline(
                        self.watched, output, staging, self.workers, plan.draft.lossy, self._stop_on_errors
                    )
                    recipe = output.recipe(audit.model, (__version__, self.request, self.options, plan.draft.rewrites))
                    proof, faults = pipeline.run(recipe, receipt_tasks)
                    self._conclude(audit, plan, pipeline, proof, faults)
            finished = True
        except CheckpointError as error:
            self.faults += error.faults
        except _RefusedError:
            pass
        faults = [*filter(None, map(self._as_reported, self.source_faults)), *self.faults]
        ok = finished and not any(fault.is_error for fault in faults)
        if not ok:
            faults = [fault for fault in faults if fault.rule != LABEL_CORRECTED]
            self._set(loaded_by=(), command=None)
        return replace(self.report, ok=ok, findings=to_findings(faults), dry_run=dry_run)

    def _set(self, **fields: object) -> None:
        self.report = replace(self.report, **fields)  # type: ignore[arg-type]

    def _as_reported(self, fault: Fault) -> Fault | None:
        """A fault of the source, as it bears on this conversion."""
        if fault.rule.cured_by is Cure.ANY_CONVERSION or (fault.rule in self.request.ignored and not fault.fatal):
            return None
        if fault.config_only and self.request.corrects_labels:
            return corrected(fault)
        if fault.rule == CONFIG_MISSING:
            fix = "Put the model's config.json beside the source, and convert again."
            return Fault(LAYOUT_CAVEAT, "The source has no config.json, so no engine can load the output.", fix=fix)
        if fault.rule == ZERO_AMBIGUOUS:
            return replace(fault, fix="None needed: the output has one reading.")
        if fault.rule in self.request.ignored:
            return replace(fault, message=f"{fault.message} This one cannot be ignored.")
        return (
            None
            if self.request.target and not fault.is_error and fault.rule.cured_by is Cure.CONVERSION_FOR_AN_ENGINE
            else fault
        )

    def _stop_on_errors(self) -> None:
        fresh, self._screened = self.source_faults[self._screened :], len(self.source_faults)
        if errors_among(filter(None, map(self._as_reported, fresh))):
            raise _RefusedError

    def _plan(self, audit: Audit) -> tuple[Plan, Output]:
        request, model = self.request, audit.model
        source_bytes = sum(self.folder.files[name].size for name in model.weight_files)
        self._set(source_layout=model.layout.name, zero_rule=model.zero_rule, source_bytes=source_bytes)
        self.watched = audit.watched()
        draft = Draft(self.watched)
        tidy.drop_inert(draft, self.options.headers_only, buffers=request.layout == "turbomind")
        rescale(draft, request.exponents)
        if request.dtype is not None:
            floats.cast(draft, request.dtype, scales=request.layout != "dense")
        if request.target:
            plan = plan_engine(draft, request.target, request.act_order, request.dtype)
        else:
            plan = plan_layout(draft, LAYOUTS[str(request.layout)], request.tp, request.dtype)
        # With part of the source unread, what the planner misses is only an echo of that.
        whole = model.complete and not model.unreadable
        read = {place[1] for linear in model.linears.values() if (place := linear.places("codes"))}
        self.faults += [
            fault
            for fault in plan.faults
            if (whole or fault.tensor in read) and (fault.fatal or fault.rule not in request.ignored)
        ]
        self._set(layout=plan.layout.name, choices=tuple(plan.choices))
        self._stop_on_errors()
        if plan.refused or not whole:
            raise _RefusedError
        if request.corrects_labels:
            tidy.note_new_form(plan.draft, model, plan.layout.name)
        encoding = plan.layout.encode(plan.draft.model, request.tp)
        self.faults += [fault for fault in encoding.warnings if fault.rule not in request.ignored]
        shards, index = lay_out(encoding, request.max_shard_bytes)
        documents = encoding.documents | index
        copies = {name: x for name, x in side_files(model, bool(encoding.raw_folder)).items() if name not in documents}
        output = Output(shards, documents, copies)
        path = str(self.destination)
        loaded_by = tuple(
            line.replace("DST", quoted(path)).replace("--tp N", f"--tp {request.tp}") for line in encoding.loaded_by
        )
        self._set(rewrites=plan.draft.rewrites, output_bytes=sum(output.sizes.values()), loaded_by=loaded_by)
        if plan.target and request.target:
            errors = [fault for fault in audit.faults if fault.is_error]
            before, _ = judge(ModelSummary(model, audit.blueprint, self.options.headers_only), request.target, errors)
            profile = PROFILES[plan.target.engine](ModelSummary(plan.draft.model, None), plan.target, plan.layout)
            self._set(
                verdict=plan.verdict,
                already_served=before.status == "served",
                command=profile.command(path),
                loaded_by=(),
            )
        return plan, output

    def _conclude(self, audit: Audit, plan: Plan, pipeline: Pipeline, proof: Proof, faults: list[Fault]) -> None:
        self._set(proof=proof, reused_shards=pipeline.reused)
        self.faults += in_place_order(faults)
        audit.check_unchanged()
        self._screened = 0
        self._stop_on_errors()
        if proof.verdict == "different":
            raise _RefusedError
        if plan.target:
            self._validate_output(pipeline.staging.folder, plan.target)
        if proof.losses:
            worst = proof.losses[0]
            message = f"{len(proof.losses):,} modules were requantized; the worst is off by {worst.relative_error:.3%}."
            self.faults.append(Fault(LOSSY_CONVERSION, message, tensor=worst.module))
        path = pipeline.staging.folder / receipt.RECEIPT
        path.write_bytes(self._receipt(audit, plan, pipeline, proof))
        flush(path)
        pipeline.staging.publish()
        self._set(written=True)

    def _validate_output(self, path: Path, target: Target) -> None:
        """The plan was judged as it would be written. Judge what was."""
        zero_format = self.options.zero_format and ("v2" if self.report.layout == "gptq-v2" else "v1")
        audit = Audit(open_folder(path), ReadOptions(zero_format=zero_format), self.workers)
        errors = [fault for fault in audit.faults if fault.is_error and fault.rule not in self.request.ignored]
        verdict, faults = judge(ModelSummary(audit.model, blueprint_of(audit.model)), target, errors)
        self._set(verdict=verdict)
        if verdict.status != "served":
            raise CheckpointError(*errors, *errors_among(faults))

    def _receipt(self, audit: Audit, plan: Plan, pipeline: Pipeline, proof: Proof) -> bytes:
        model, sizes, folder = audit.model, pipeline.output.sizes, self.folder
        return dump(
            {
                "format_version": receipt.FORMAT_VERSION,
                "gptqkit": __version__,
                "source": {
                    # A local path would travel with an upload, so only its last part is kept.
                    "name": folder.title if folder.revision else Path(folder.title).resolve().name,
                    "revision": folder.revision,
                    "layout": model.layout.name,
                    "fingerprint": receipt.fingerprint(folder, model.weight_files),
                },
                "layout": plan.layout.name,
                "tp": self.request.tp,
                "engine": plan.target and {"name": str(plan.target), "gpu": plan.target.gpu.name},
                "zero_rule": model.zero_rule,
                "zero_format": self.options.zero_format,
                "ignore": sorted(rule.name for rule in self.request.ignored),
                "rewrites": as_json(plan.draft.rewrites),
                "compared": claims(proof) | {"losses": as_json(proof.losses)},
                "files": {name: {"size": sizes[name], "sha256": pipeline.digests[name]} for name in sorted(sizes)},
            }
        )
