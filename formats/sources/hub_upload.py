"""Write to the Hub: push files in one commit, and list what a commit holds."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.sources.folder import File
from gptqkit.formats.sources.hub_errors import hub_errors
from gptqkit.formats.sources.hub_requests import model_info

_RUN_AGAIN = "Run it again: files that arrived are not sent twice."


@dataclass(frozen=True)
class Head:
    """The last commit of a repository's main branch, and the names of its files."""

    repo_id: str  # with its owner, even if the user gave none
    oid: str | None  # None if there is no commit yet
    names: tuple[str, ...]


@dataclass(frozen=True)
class Commit:
    """A commit on the Hub."""

    repo_id: str  # with its owner, even if the user gave none
    oid: str
    url: str  # of its page, or of its pull request


@dataclass(frozen=True)
class CommittedFile:
    """What the Hub says of a file. It gives a sha256 only for large ones; small ones are in git."""

    size: int | None
    sha256: str | None
    git_blob_id: str | None

    def has_checksum_of(self, file: File, sha256: str) -> bool:
        """Whether the Hub's checksum is that of this local file, whose sha256 is given."""
        if self.sha256 is not None:
            return self.sha256 == sha256
        blob = b"blob %d\0" % file.size + file.read()
        return self.git_blob_id == hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def check_repo_id(repo_id: str) -> None:
    """Raise CannotRunError unless a repository may have this name. The Hub is not asked."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    with hub_errors(repo_id):
        validate_repo_id(repo_id)


class Push:
    """Files that are ready to be sent in one commit. Making it reads them, but does not contact the Hub."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        import huggingface_hub as hub

        self._additions = [hub.CommitOperationAdd(name, path) for name, path in paths.items()]

    def send(self, head: Head, deletions: Sequence[str], create_pr: bool) -> Commit:
        """Commit the files and the deletions on top of `head`. The Hub refuses if the branch has moved since."""
        import huggingface_hub as hub

        removals = [hub.CommitOperationDelete(name, is_folder=False) for name in deletions]
        with hub_errors(head.repo_id):
            try:
                commit = hub.HfApi().create_commit(
                    head.repo_id,
                    [*removals, *self._additions],
                    commit_message="Upload with gptqkit",
                    create_pr=create_pr,
                    parent_commit=head.oid,
                )
            except hub.errors.HfHubHTTPError as error:
                if error.response.status_code != HTTPStatus.PRECONDITION_FAILED:
                    raise
                message = f"{head.repo_id} got another commit during the upload, so this one was not made."
                raise CannotRunError(message, _RUN_AGAIN) from error
            except (RuntimeError, ValueError) as error:
                raise CannotRunError(f"The upload failed: {error}", _RUN_AGAIN) from error
        return Commit(head.repo_id, commit.oid, commit.pr_url or commit.commit_url)


def open_head(repo_id: str, private: bool, create_pr: bool) -> Head:
    """List the repository's main branch, after making the repository if there is none."""
    with hub_errors(repo_id):
        full_id = _ensure_repository(repo_id, private, create_pr)
        info = model_info(full_id)
    if private and not info.private:
        raise CannotRunError(f"{full_id} exists and is public.", "Make it private on the Hub first, or drop --private.")
    return Head(full_id, info.sha, tuple(sibling.rfilename for sibling in info.siblings or ()))


def _ensure_repository(repo_id: str, private: bool, create_pr: bool) -> str:
    """See that the repository exists. Returns its id, with its owner."""
    import huggingface_hub as hub

    api = hub.HfApi()
    # A pull request may be for someone else's repository, which we have no right to create.
    if not (create_pr and api.repo_exists(repo_id)):
        # None leaves the choice to the owner's default, where False would make it public.
        repo_id = api.create_repo(repo_id, private=private or None, exist_ok=True).repo_id
    return repo_id


def files_at(commit: Commit) -> dict[str, CommittedFile]:
    """Every file of the repository as of this commit, by name."""
    with hub_errors(commit.repo_id):
        info = model_info(commit.repo_id, commit.oid)
    files = {}
    for sibling in info.siblings or ():
        sha256 = sibling.lfs.sha256 if sibling.lfs else None
        files[sibling.rfilename] = CommittedFile(sibling.size, sha256, sibling.blob_id)
    return files
