"""Prove two checkpoints equal, in any layouts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.json_file import Json, as_object
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.reader import ReadOptions
from gptqkit.formats.receipt import RECEIPT, fingerprint
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.workers import Task, Workers, batched
from gptqkit.validators.audit import Audit, place_order
from gptqkit.validators.findings import Report, is_error, passes, to_findings
from gptqkit.validators.proof.prover import OBSERVABLE, Proof, Prover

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


def verify_folders(
    a: Folder, b: Folder, options: ReadOptions, ignore: frozenset[str], workers: Workers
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
        workers.run(batched(tasks), "verifying")
        proof = prover.proof()
        faults += sorted(prover.faults, key=place_order)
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
        layouts=tuple(model.layout for model in models),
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
        elif is_error(fault) and fault.rule != "config-missing":
            yield fault


def corrected(fault: Fault) -> Fault:
    return Fault("label-corrected", f"In the source ({fault.rule}): {fault.message}", fault.file, fault.tensor)


def claims(proof: Proof) -> Json:
    """What a receipt records of a proof."""
    keys = ("verdict", "modules", "weights", "tensors", "settings", "largest_error")
    return {key: getattr(proof, key) for key in keys}


def _untrue_claims(receipt: Json, proof: Proof) -> Iterator[Fault]:
    declared = {str(rewrite.get("kind")) for rewrite in receipt["rewrites"]} - set(UNOBSERVABLE)
    for kind in sorted(declared ^ proof.rewrites.keys()):
        if kind in declared:
            state = "the tensors do not show" if kind in OBSERVABLE else "is unknown"
            yield Fault("receipt-mismatch", f"It declares the rewrite {kind[:40]!r}, which {state}.", RECEIPT)
        else:
            yield Fault("receipt-mismatch", f"The tensors show the rewrite {kind!r}, which it omits.", RECEIPT)
    for key in ("verdict", "modules", "weights", "tensors"):
        stated, found = receipt["compared"].get(key), getattr(proof, key)
        if stated != found:
            yield Fault(
                "receipt-mismatch", f"It gives `{key}` as {str(stated)[:40]}; the proof finds {found}.", RECEIPT
            )
