"""Prove two checkpoints equal, in any layouts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.receipt import RECEIPT, RECEIPT_MISMATCH, fingerprint
from gptqkit.formats.rule import Rule
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.hub import Source, resolve
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.findings import Report, in_place_order, passes, rules_named, to_findings
from gptqkit.validators.legacy_audit import Audit
from gptqkit.validators.proof.prover import OBSERVABLE, Proof, Prover
from gptqkit.validators.rules.corrected import corrected
from gptqkit.validators.rules.quantization_config import CONFIG_MISSING

# These change no weight that the proof compares, or show only as its rounding error.
UNOBSERVABLE = ("relabel", "rename", "mirror", "cast", "requantize", "legacy-rope")


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Report):
    """`proof` is None where a checkpoint could not be read."""

    a: str
    b: str
    layouts: tuple[str, ...] = ()
    zero_rules: tuple[str | None, ...] = ()
    proof: Proof | None = None


def verify(
    a: Source,
    b: Source,
    *,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> VerifyReport:
    """Prove two checkpoints equal, in any layouts. Raises CannotRunError for a bad argument or a missing path."""
    options, ignored, workers = read_options(zero_rule, zero_format), rules_named(ignore), Workers(jobs, progress)
    with system_errors():
        return verify_folders(resolve(a, revision), resolve(b, revision), options, ignored, workers)


def verify_folders(
    a: Folder, b: Folder, options: ReadOptions, ignore: frozenset[Rule], workers: Workers
) -> VerifyReport:
    audits, faults = [], []
    for folder in (a, b):
        # What we wrote has one reading, and needs no flag that was meant for its source.
        own = replace(options, zero_format=None) if RECEIPT in folder.files else options
        try:
            audit = Audit(folder, own, workers)
            blueprint_of(audit.model)  # the proof needs sizes that make sense
            audits.append(audit)
        except CheckpointError as error:
            faults += _located(folder, error.faults)
    if len(audits) < 2:
        return VerifyReport(ok=False, findings=to_findings(faults), a=a.title, b=b.title)
    left, right = audits
    proof = None
    if left.model.complete and right.model.complete:
        prover = Prover(left.model, right.model)
        tasks = [
            *left.receipt_tasks(),
            *right.receipt_tasks(),
            *(Task(check.run, check.size) for check in prover.checks),
        ]
        workers.run(tasks, "verifying")
        proof = prover.proof()
        faults += in_place_order(prover.faults)
        if right.receipt and _was_made_from(right.receipt, left) and proof.verdict != "different":
            faults += _located(b, _untrue_claims(right.receipt, proof))
    for audit, other in ((left, right), (right, left)):
        audit.check_unchanged()
        faults += _located(audit.model.folder, _relevant(audit, other))
    findings = to_findings(fault for fault in faults if fault.fatal or fault.rule not in ignore)
    if proof and any(fault.fatal for fault in faults):
        proof = replace(proof, verdict="different")
    models = (left.model, right.model)
    return VerifyReport(
        ok=passes(findings),
        findings=findings,
        a=a.title,
        b=b.title,
        layouts=tuple(model.layout.name for model in models),
        zero_rules=tuple(model.zero_rule for model in models),
        proof=proof,
    )


def _located(folder: Folder, faults: "Iterator[Fault] | tuple[Fault, ...]") -> list[Fault]:
    """With two checkpoints in play, a file's name alone is ambiguous."""
    root = folder.title.removesuffix(folder.chosen or "").rstrip("/")
    return [replace(fault, file="/".join(filter(None, (root, fault.file)))) for fault in faults]


def _was_made_from(receipt: Json, source: Audit) -> bool:
    model = source.model
    return as_object(receipt.get("source")).get("fingerprint") == fingerprint(model.folder, model.weight_files)


def _relevant(audit: Audit, other: Audit) -> Iterator[Fault]:
    """A side's own errors: engines would not read it as we did. Warnings are for `validate`."""
    is_source = other.receipt is not None and _was_made_from(other.receipt, audit)
    for fault in audit.faults:
        if fault.config_only and is_source:
            yield corrected(fault)
        elif fault.is_error and fault.rule != CONFIG_MISSING:
            yield fault


def claims(proof: Proof) -> Json:
    """What a receipt records of a proof."""
    keys = ("verdict", "modules", "weights", "tensors", "settings", "largest_error")
    return {key: getattr(proof, key) for key in keys}


def _untrue_claims(receipt: Json, proof: Proof) -> Iterator[Fault]:
    declared = {str(rewrite.get("kind")) for rewrite in receipt["rewrites"]} - set(UNOBSERVABLE)
    for kind in sorted(declared ^ proof.rewrites.keys()):
        if kind in declared:
            state = "the tensors do not show" if kind in OBSERVABLE else "is unknown"
            yield Fault(RECEIPT_MISMATCH, f"It declares the rewrite {kind[:40]!r}, which {state}.", RECEIPT)
        else:
            yield Fault(RECEIPT_MISMATCH, f"The tensors show the rewrite {kind!r}, which it omits.", RECEIPT)
    for key in ("verdict", "modules", "weights", "tensors"):
        stated, found = receipt["compared"].get(key), getattr(proof, key)
        if stated != found:
            yield Fault(RECEIPT_MISMATCH, f"It gives `{key}` as {str(stated)[:40]}; the proof finds {found}.", RECEIPT)
