"""What can go wrong: a fault in a checkpoint, or a command that cannot run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """One defect, under the name of the rule that explains it."""

    rule: str
    message: str
    file: str | None = None
    tensor: str | None = None
    fix: str | None = None
    # Something could not be read or written, so ignoring the rule cannot make a conversion possible.
    fatal: bool = False
    # The tensors are sound and have one reading, so writing a new label cures it.
    config_only: bool = False


class CheckpointError(Exception):
    """Faults that stop the work in hand."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__("; ".join(fault.message for fault in faults))
        self.faults = faults


def unreadable(
    rule: str, message: str, file: str | None = None, tensor: str | None = None, fix: str | None = None
) -> CheckpointError:
    return CheckpointError(Fault(rule, message, file, tensor, fix, fatal=True))


class CannotRunError(Exception):
    """The command could not run: a bad argument, a missing path, a full disk. The CLI exits 2."""

    def __init__(self, message: str, fix: str, file: str | None = None) -> None:
        super().__init__(f"{message} {fix}")
        self.message = message
        self.fix = fix
        self.file = file
