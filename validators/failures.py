"""Turn one part's failure into a finding, so that it hides no other part's result."""

import logging
from collections.abc import Iterable

from gptqkit.formats.faults import CANNOT_RUN, CannotRunError, Fault
from gptqkit.validators.findings import Finding


def cannot_run(error: Exception, subject: str = "") -> Fault:
    """The fault for a failure. `subject` names what failed, where the finding's place does not."""
    if not isinstance(error, CannotRunError):
        logging.getLogger("gptqkit").debug("Internal error", exc_info=error)
        error = CannotRunError(f"Internal error: {error!r}.", "Please report it, with the output of --debug.")
    message = f"{subject}: {error.message}" if subject else error.message
    return Fault(CANNOT_RUN, message, error.file, fix=error.fix, fatal=True, cause=message)


def could_not_run(findings: Iterable[Finding]) -> bool:
    """Whether some part of a command could not run, which makes its exit code 2."""
    return any(finding.rule == CANNOT_RUN.name for finding in findings)
