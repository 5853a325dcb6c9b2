"""`upload`: validate, check for publishing, push, and compare the Hub's copy with the local one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gptqkit.converter.advised import with_remedies
from gptqkit.converter.stale_files import stale_files
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, Fault
from gptqkit.formats.file_names import is_weights
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.receipt import sha256_of
from gptqkit.formats.sources.folder import File, Folder, open_folder
from gptqkit.formats.sources.hub_download import open_repository
from gptqkit.formats.sources.hub_upload import CommittedFile, Head, Push, check_repo_id, files_at, open_head
from gptqkit.formats.sources.resolve import Source
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.baseline.records import Comparison
from gptqkit.validators.baseline.release import open_release
from gptqkit.validators.baseline.rules import BASELINE_LOSS, BASELINE_STOPS_SERVING
from gptqkit.validators.engines.dry_loads import shared_dry_loaders
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.target import EngineOptions
from gptqkit.validators.failures import cannot_run
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.requirements import Names, Requirements, gather_requirements
from gptqkit.validators.rules.publishing import UPLOAD_MISMATCH, check_publishing, publishable
from gptqkit.validators.validate import CheckpointResult, validate_folder, with_changes


@dataclass(frozen=True)
class UploadedFile:
    """A file that was pushed, or would be."""

    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class UploadReport(Report):
    """What `upload` checked and pushed.

    `url` and `commit` are None unless a push was made. A pull request's `url` is its page.
    `stale` names the repository's older files that would mix with these. If there is a commit, it deleted them.
    `baseline` holds what changed since the model that the repository held, if it held one and was asked.
    """

    source: str
    repo_id: str
    dry_run: bool
    files: tuple[UploadedFile, ...]
    verdicts: tuple[Verdict, ...]
    url: str | None = None
    commit: str | None = None
    stale: tuple[str, ...] = ()
    baseline: Comparison | None = None


@with_remedies
def upload(
    source: Source,
    repo_id: str,
    *,
    engine: Names = None,
    gpu: Names = None,
    tp: int | Sequence[int] | None = None,
    expert_parallel: bool = False,
    engine_python: Source | None = None,
    dry_load: bool = True,
    strict: bool = False,
    private: bool = False,
    create_pr: bool = False,
    delete_stale: bool = False,
    dry_run: bool = False,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    settings: Source | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> UploadReport:
    """Push the folder `source` to the Hub in one commit, but only if it passes.

    It is compared with the model that the repository holds, as `validate` does with a baseline.
    Older files there that would mix with these stop it, unless `delete_stale` lets that commit remove them.
    Raises CannotRunError for a bad argument, a missing path or a failure of the Hub.
    """
    options = read_options(zero_rule, zero_format)
    engine_options = EngineOptions(engine_python, dry_load, expert_parallel)
    workers = Workers(jobs, progress)
    with system_errors(), shared_dry_loaders():
        check_repo_id(repo_id)
        path = Path(source)
        if not path.is_dir():
            raise CannotRunError(f"{source} is not a folder.", "Give the folder to publish.")
        folder = open_folder(path)
        requirements = gather_requirements(engine, gpu, tp, engine_options, strict, (), ignore, settings)

        validated = validate_folder(folder, options, requirements, workers, extra_check=check_publishing)
        files = publishable(folder.files)
        report = UploadReport(
            ok=validated.ok,
            findings=validated.findings,
            source=folder.title,
            repo_id=repo_id,
            dry_run=dry_run,
            files=tuple(UploadedFile(name, file.size) for name, file in files.items()),
            verdicts=validated.verdicts,
        )
        if dry_run or not report.ok:
            return report

        digests = _hash_files(files, workers)
        push = Push({name: path / name for name in files})
        # Hashing is slow, so look for changes last: what is sent must be what was validated.
        if changes := _changes(folder):
            return _with_errors(report, changes)

        head = open_head(repo_id, private, create_pr)
        stale = stale_files(head.names, files.keys())
        # Compare even if stale files stop the upload: whoever deletes them should know what is lost with them.
        kept = set(head.names).difference(files, stale)
        compared = _since_last_release(validated, folder, head, kept, options, requirements, workers)
        report = replace(report, ok=compared.ok, findings=compared.findings, baseline=compared.baseline)
        if stale and not delete_stale:
            return replace(_with_errors(report, _stale_faults(stale)), stale=stale)
        if not report.ok:
            return report
        if changes := _changes(folder):  # comparing took time too
            return _with_errors(report, changes)
        commit = push.send(head, stale, create_pr)

        on_hub = files_at(commit)
        mismatches = [*_differences(files, digests, on_hub), *_stale_faults(stale_files(on_hub, files.keys()))]
        return replace(_with_errors(report, mismatches), url=commit.url, commit=commit.oid, stale=stale)


def _since_last_release(
    validated: CheckpointResult,
    folder: Folder,
    head: Head,
    kept: Collection[str],
    options: ReadOptions,
    requirements: Requirements,
    workers: Workers,
) -> CheckpointResult:
    """The folder's result, with what changed since the model in the repository, if there is one."""
    if not any(is_weights(name) for name in head.names if name not in kept):
        return validated
    try:
        with system_errors():
            old = open_release(open_repository(head.repo_id, head.oid, headers_only=True), options, workers)
            if not old.is_checkpoint:
                return validated
            return with_changes(validated, folder, old, options, requirements, workers, kept)
    except Exception as error:
        if {BASELINE_LOSS, BASELINE_STOPS_SERVING} <= requirements.policy.ignored:
            return validated  # nothing that it could have found would stop the upload
        failure = cannot_run(error, f"{folder.title} could not be compared with {head.repo_id}")
        failure = replace(failure, fix=f"{failure.fix} To upload without comparing, add `--ignore baseline`.")
        return replace(validated, ok=False, findings=to_findings([failure]) + validated.findings)


def _hash_files(files: dict[str, File], workers: Workers) -> dict[str, str]:
    """Each file's sha256."""
    tasks = [Task(partial(sha256_of, file), file.size) for file in files.values()]
    return dict(zip(files, workers.run(tasks, "hashing"), strict=True))


def _with_errors(report: UploadReport, errors: list[Fault]) -> UploadReport:
    """The report with any errors that came after the validation."""
    return replace(report, ok=report.ok and not errors, findings=to_findings(errors) + report.findings)


def _changes(folder: Folder) -> list[Fault]:
    message = "The file changed after it was validated."
    return [Fault(SOURCE_CHANGED, message, name, cause="changed after validation") for name in folder.changed_files()]


def _differences(files: dict[str, File], digests: dict[str, str], on_hub: dict[str, CommittedFile]) -> Iterator[Fault]:
    """A fault for each pushed file that the Hub does not hold as it is here."""
    for name, file in files.items():
        copy = on_hub.get(name)
        if copy is None:
            yield Fault(UPLOAD_MISMATCH, "The file is not on the Hub.", name, cause="absent")
        elif name == ".gitattributes":
            continue  # the Hub adds its own lines
        elif copy.size != file.size:
            message = f"The Hub has {copy.size} bytes, not {file.size}."
            yield Fault(UPLOAD_MISMATCH, message, name, cause="size", data={"on_hub": copy.size, "local": file.size})
        elif not copy.has_checksum_of(file, digests[name]):
            yield Fault(UPLOAD_MISMATCH, "The Hub's checksum is not the local file's.", name, cause="checksum")


def _stale_faults(names: Iterable[str]) -> list[Fault]:
    """A fault for each file of the repository that a loader could take for this model's."""
    message = "The repository has this file from an earlier upload, and loaders may take it for this model's."
    fix = "Add `--delete-stale` to remove the file in the same commit. If this model needs it, put it in the folder."
    return [Fault(UPLOAD_MISMATCH, message, name, fix=fix, cause="left over") for name in names]
