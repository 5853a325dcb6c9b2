"""`verify`: prove two checkpoints equal, in any layouts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.containers.rules import FILE_STRAY
from gptqkit.formats.faults import CheckpointError, Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.parts_beside import supplies
from gptqkit.formats.receipt import RECEIPT
from gptqkit.formats.sources.folder import Folder
from gptqkit.formats.sources.resolve import Source, resolve
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.audit import Audit, audit_folder
from gptqkit.validators.findings import Policy, Report, passes, rules_named, to_findings
from gptqkit.validators.pasting import with_real_paths
from gptqkit.validators.proof.prover import ProofResult, conclude, plan_proof
from gptqkit.validators.proof.receipt import untrue_claims, was_made_from
from gptqkit.validators.proof.records import Proof
from gptqkit.validators.proof.rules import WEIGHTS_DIFFER
from gptqkit.validators.proof.side_files import compare_side_files
from gptqkit.validators.rules.corrected import corrected
from gptqkit.validators.rules.files import CONFIG_MISSING
from gptqkit.validators.rules.receipt import check_listing, checksum_tasks
from gptqkit.validators.scan import check_unchanged
from gptqkit.validators.workable import with_workable_fixes

_LOSSY_ON_PURPOSE = (
    f"{RECEIPT} says that the copy was requantized, and lists the modules that must differ. For a copy that can be"
    " proved equal, convert with another `--act-order`."
)


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Report):
    """The result of `verify`. `proof` is None where a checkpoint could not be read."""

    a: str
    b: str
    layouts: tuple[str, ...] = ()
    zero_rules: tuple[str | None, ...] = ()
    ambiguous_zero_points: tuple[int, ...] = ()  # how many each zero rule decides
    proof: Proof | None = None


def verify(
    a: Source,
    b: Source,
    *,
    strict: bool = False,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    revision: str | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> VerifyReport:
    """Prove two checkpoints equal, in any layouts. With `strict`, a warning fails too.

    Raises CannotRunError for a bad argument or a missing path.
    """
    options = read_options(zero_rule, zero_format)
    policy = Policy(ignored=rules_named(ignore))
    workers = Workers(jobs, progress)
    with system_errors():
        folders = [resolve(a, revision), resolve(b, revision)]
        audits = []
        faults: list[Fault] = []
        for folder in folders:
            try:
                audits.append(_open(folder, replace(options, parts_beside=False), workers))
            except CheckpointError as error:
                faults += _located(folder, error.faults)
        if faults:
            return VerifyReport(ok=False, findings=to_findings(faults), a=folders[0].title, b=folders[1].title)
        left = _with_parts_of(audits[1], audits[0], workers)
        right = _with_parts_of(audits[0], audits[1], workers)
        return _compare(left, right, policy, strict, workers)


def _open(folder: Folder, options: ReadOptions, workers: Workers) -> Audit:
    if RECEIPT in folder.files:
        # What we wrote has one reading, and needs no flag that was meant for its source.
        options = replace(options, zero_format=None)
    audit = audit_folder(folder, options, workers, architecture=False)
    blueprint_of(audit.model)  # it raises on sizes that make no sense, which the proof cannot work with
    return audit


def _with_parts_of(other: Audit, audit: Audit, workers: Workers) -> Audit:
    """Read the parts beside one side's index, if the other has them in its shards. Otherwise they compare as files."""
    if not any(fault.rule is FILE_STRAY for fault in audit.model.faults):
        return audit
    try:
        fuller = _open(audit.model.folder, replace(audit.options, parts_beside=True), workers)
    except CheckpointError:
        return audit
    return fuller if supplies(fuller.model, audit.model, other.model) else audit


def _compare(left: Audit, right: Audit, policy: Policy, strict: bool, workers: Workers) -> VerifyReport:
    proof = None
    faults: list[Fault] = []
    if left.model.complete and right.model.complete:
        proof, faults = _prove(left, right, policy, workers)
    for audit, other in ((left, right), (right, left)):
        errors = list(_own_errors(audit, other, workers))
        faults += _located(audit.model.folder, with_workable_fixes(errors, audit, errors, policy))
    if proof and any(fault.fatal for fault in faults):
        proof = replace(proof, verdict="different", unsettled=())
    findings = to_findings(with_real_paths(policy.apply(faults), left.model.folder))
    return VerifyReport(
        ok=passes(findings, strict),
        findings=findings,
        a=left.model.folder.title,
        b=right.model.folder.title,
        layouts=(left.model.layout.name, right.model.layout.name),
        zero_rules=(left.model.zero_rule, right.model.zero_rule),
        ambiguous_zero_points=(left.ambiguous_zero_points, right.ambiguous_zero_points),
        proof=proof,
    )


def _prove(left: Audit, right: Audit, policy: Policy, workers: Workers) -> ProofResult:
    """Run the proof. If the right side was converted from the left, check its receipt's claims too."""
    plan = plan_proof(left.model, right.model)
    plan = replace(plan, faults=(*plan.faults, *compare_side_files(left.model, right.model, workers)))
    results = workers.run([Task(check.run, check.size, check.held) for check in plan.checks], "verifying")
    proof, faults = conclude(plan, results, policy)
    if proof.verdict != "different" and right.receipt and was_made_from(right.receipt, left.model):
        faults += _located(right.model.folder, untrue_claims(right.receipt, proof))
    if _was_requantized_from(right, left) or _was_requantized_from(left, right):
        faults = [replace(fault, fix=_LOSSY_ON_PURPOSE) if fault.rule is WEIGHTS_DIFFER else fault for fault in faults]
    return ProofResult(proof, faults)


def _was_requantized_from(output: Audit, source: Audit) -> bool:
    """Whether the output's receipt says that a lossy conversion made it from this source."""
    receipt = output.receipt
    return bool(receipt and receipt["compared"].get("verdict") == "lossy" and was_made_from(receipt, source.model))


def _own_errors(audit: Audit, other: Audit, workers: Workers) -> Iterator[Fault]:
    """One side's errors, which mean that engines would not read it as we did. Warnings are for `validate`."""
    model = audit.model
    faults = list(audit.faults)
    if model.complete:
        faults += check_listing(model, audit.receipt)
        for mismatches in workers.run(checksum_tasks(model, audit.receipt), "hashing"):
            faults += mismatches
    faults += check_unchanged(model.folder)

    is_source = was_made_from(other.receipt, model)
    for fault in faults:
        if fault.config_only and is_source:
            yield corrected(fault)
        elif fault.is_error and fault.rule is not CONFIG_MISSING:  # bare weights files can be compared too
            yield fault


def _located(folder: Folder, faults: Iterable[Fault]) -> list[Fault]:
    """Put the checkpoint before each file's name, which alone is ambiguous with two in play."""
    root = folder.title.removesuffix(folder.chosen or "").rstrip("/")
    faults = with_real_paths(faults, folder)
    return [replace(fault, file="/".join(filter(None, (root, fault.file)))) for fault in faults]
