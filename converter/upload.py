"""`upload`: validate, check for publishing, push, and compare the Hub's copy with the local one."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gptqkit.formats.config_files import QUANTIZATION_FILES
from gptqkit.formats.containers.weight_files import WEIGHT_SUFFIXES
from gptqkit.formats.faults import SOURCE_CHANGED, CannotRunError, Fault
from gptqkit.formats.receipt import RECEIPT, sha256_of
from gptqkit.formats.sources.folder import File, Folder, open_folder
from gptqkit.formats.sources.hub import Source, hub_errors
from gptqkit.formats.workers import Task, Workers
from gptqkit.validators.arguments import read_options, system_errors
from gptqkit.validators.engines.verdict import Verdict
from gptqkit.validators.findings import Report, to_findings
from gptqkit.validators.requirements import Names, gather_requirements
from gptqkit.validators.rules.publishing import UPLOAD_MISMATCH, check_publishing, publishable
from gptqkit.validators.validate import validate_folder


@dataclass(frozen=True)
class UploadedFile:
    name: str
    size: int


@dataclass(frozen=True, kw_only=True)
class UploadReport(Report):
    """`url` and `commit` are None unless a push was made. A pull request's `url` is its page."""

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
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    options, workers = read_options(zero_rule, zero_format), Workers(jobs, progress)
    with system_errors():
        with hub_errors(repo_id):
            validate_repo_id(repo_id)
        if not Path(source).is_dir():
            raise CannotRunError(f"{source} is not a folder.", "Give the folder to publish.")
        folder, gate = open_folder(Path(source)), gather_requirements(engine, gpu, tp, strict, (), ignore, settings)
        result = validate_folder(folder, options, gate, workers, extra_check=check_publishing)
        files = publishable(folder.files)
        report = UploadReport(
            ok=result.ok,
            findings=result.findings,
            source=folder.title,
            repo_id=repo_id,
            dry_run=dry_run,
            files=tuple(UploadedFile(name, file.size) for name, file in files.items()),
            verdicts=result.verdicts,
        )
        if dry_run or not result.ok:
            return report
        with hub_errors(repo_id):
            return _push(report, folder, workers, private, create_pr)


def _push(report: UploadReport, folder: Folder, workers: Workers, private: bool, create_pr: bool) -> UploadReport:
    import huggingface_hub as hub

    api, files, digests = hub.HfApi(), publishable(folder.files), dict[str, str]()

    def digest(file: File) -> None:
        digests[file.name] = sha256_of(file)

    workers.run([Task(partial(digest, file), file.size) for file in files.values()], "hashing")
    additions = [hub.CommitOperationAdd(name, Path(report.source) / name) for name in files]
    if changed := [
        Fault(SOURCE_CHANGED, "The file changed after it was validated.", x) for x in folder.changed_files()
    ]:
        return replace(report, ok=False, findings=to_findings(changed) + report.findings)
    repo_id = report.repo_id
    # A pull request may be for someone else's repository, which we have no right to create.
    if not (create_pr and api.repo_exists(repo_id)):
        repo_id = api.create_repo(repo_id, private=private or None, exist_ok=True).repo_id
    if private and not api.model_info(repo_id).private:
        raise CannotRunError(f"{repo_id} exists and is public.", "Make it private on the Hub first, or drop --private.")
    try:
        commit = api.create_commit(repo_id, additions, commit_message="Upload with gptqkit", create_pr=create_pr)
    except (RuntimeError, ValueError) as error:
        raise CannotRunError(
            f"The upload failed: {error}", "Run it again: files that arrived are not sent twice."
        ) from error
    remote = api.model_info(repo_id, revision=commit.oid, files_metadata=True).siblings or []
    faults = list(_differences(files, digests, {entry.rfilename: entry for entry in remote}))
    findings = to_findings(faults) + report.findings
    return replace(report, ok=not faults, findings=findings, url=commit.pr_url or commit.commit_url, commit=commit.oid)


def _differences(files: dict[str, File], digests: dict[str, str], remote: dict[str, Any]) -> Iterator[Fault]:
    for name, file in files.items():
        entry = remote.get(name)
        if entry is None:
            yield Fault(UPLOAD_MISMATCH, "The file is not on the Hub.", name)
        elif name == ".gitattributes":
            continue  # the Hub adds its own lines
        elif entry.size != file.size:
            yield Fault(UPLOAD_MISMATCH, f"The Hub has {entry.size} bytes, not {file.size}.", name)
        elif entry.lfs.sha256 != digests[name] if entry.lfs else entry.blob_id != _git_blob_id(file):
            yield Fault(UPLOAD_MISMATCH, "The Hub's checksum is not the local file's.", name)
    for name in sorted(remote.keys() - files.keys()):
        if "/" not in name and (
            name.endswith((*WEIGHT_SUFFIXES, ".index.json")) or name in (*QUANTIZATION_FILES, RECEIPT)
        ):
            yield Fault(UPLOAD_MISMATCH, "It is left from an earlier upload, and loaders may prefer it.", name)


def _git_blob_id(file: File) -> str:
    """The Hub gives a sha256 only for large files. Small ones are in git."""
    return hashlib.sha1(b"blob %d\0" % file.size + file.read(), usedforsecurity=False).hexdigest()
