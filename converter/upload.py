"""`upload`: validate, check for publishing, push, and compare the Hub's copy with the local one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, Fault
from gptqkit.formats.receipt import RECEIPT, sha256_of
from gptqkit.formats.sources.folder import File, Folder, open_folder
from gptqkit.formats.sources.hub_upload import CommittedFile, Push, check_repo_id, files_at
from gptqkit.formats.sources.resolve import Source
from gptqkit.formats.sources.suffixes import WEIGHT_SUFFIXES
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.requirements import Names, gather_requirements
from gptqkit.validators.rules.publishing import UPLOAD_MISMATCH, check_publishing, publishable
from gptqkit.validators.validate import validate_folder


@dataclass(frozen=True)
class UploadedFile:
    """A file that was pushed, or would be."""

    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class UploadReport(Report):
    """What `upload` checked and pushed.

    `url` and `commit` are None unless a push was made. A pull request's `url` is its page.
    """

    source: str
    repo_id: str
    dry_run: bool
    files: tuple[UploadedFile, ...]
    verdicts: tuple[Verdict, ...]
    url: str | None = None
    commit: str | None = None


def upload(
    source: Source,
    repo_id: str,
    *,
    engine: Names = None,
    gpu: Names = None,
    tp: int | Sequence[int] | None = None,
    strict: bool = False,
    private: bool = False,
    create_pr: bool = False,
    dry_run: bool = False,
    ignore: Iterable[str] = (),
    zero_rule: str | None = None,
    zero_format: str | None = None,
    settings: Source | None = None,
    jobs: int | None = None,
    progress: bool = False,
) -> UploadReport:
    """Push the folder `source` to the Hub in one commit, but only if it passes. Nothing on the Hub is deleted.

    Raises CannotRunError for a bad argument, a missing path or a failure of the Hub.
    """
    options = read_options(zero_rule, zero_format)
    workers = Workers(jobs, progress)
    with system_errors():
        check_repo_id(repo_id)
        path = Path(source)
        if not path.is_dir():
            raise CannotRunError(f"{source} is not a folder.", "Give the folder to publish.")
        folder = open_folder(path)
        requirements = gather_requirements(engine, gpu, tp, strict, (), ignore, settings)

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
        commit = push.send(repo_id, private, create_pr)

        on_hub = files_at(commit)
        mismatches = [*_differences(files, digests, on_hub), *_leftovers(files, on_hub)]
        return replace(_with_errors(report, mismatches), url=commit.url, commit=commit.oid)


def _hash_files(files: dict[str, File], workers: Workers) -> dict[str, str]:
    """Each file's sha256."""
    tasks = [Task(partial(sha256_of, file), file.size) for file in files.values()]
    return dict(zip(files, workers.run(tasks, "hashing"), strict=True))


def _with_errors(report: UploadReport, errors: list[Fault]) -> UploadReport:
    """The report of a folder that passed, with any errors that came later."""
    return replace(report, ok=not errors, findings=to_findings(errors) + report.findings)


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


def _leftovers(files: dict[str, File], on_hub: dict[str, CommittedFile]) -> Iterator[Fault]:
    """A fault for each file of an earlier upload that a loader could take for this model's."""
    for name in sorted(on_hub.keys() - files.keys()):
        if _is_read_by_loaders(name):
            message = "It is left from an earlier upload, and loaders may prefer it."
            yield Fault(UPLOAD_MISMATCH, message, name, cause="left over")


def _is_read_by_loaders(name: str) -> bool:
    if "/" in name:
        return False
    return name.endswith((*WEIGHT_SUFFIXES, ".index.json")) or name in (*QUANTIZATION_FILES, RECEIPT)
