"""Which targets' verdicts changed. Both releases are judged on the same evidence, or not at all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gptqkit.formats.faults import Fault
from gptqkit.formats.workers import Workers
from gptqkit.validators.audit import Audit
from gptqkit.validators.baseline.records import Change, Effect, Gap
from gptqkit.validators.engines.choice import parse_target
from gptqkit.validators.engines.records import Verdict
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.verdict import judge_all
from gptqkit.validators.requirements import Requirements
from gptqkit.validators.scan import scan

# Asked where the user names no target, since most published checkpoints are served with it.
_USUAL_ENGINE = "vllm"


@dataclass(frozen=True)
class Judge:
    """Compares two audits of one depth. `reported` are the new release's verdicts, as its own validation gave them."""

    old: Audit
    new: Audit
    reported: Sequence[Verdict]
    requirements: Requirements
    workers: Workers

    @property
    def targets(self) -> Sequence[Target]:
        return self.requirements.targets or [parse_target(_USUAL_ENGINE)]

    def changes(self) -> Iterator[Change | Gap]:
        """A change for each target whose verdict or kernels differ."""
        reported = dict(zip(self.requirements.targets, self.reported, strict=False))  # none, if judging failed
        for target in dict.fromkeys(self.targets):
            was = self._verdict(self.old, target)
            now = reported.get(target) if self.requirements.targets else self._verdict(self.new, target)
            if was is None or now is None:
                yield Gap(f"the verdict of {name_of_target(target)}", "One of the releases could not be judged.")
            elif was.status != now.status:
                yield from self._changed_status(target, was, now)
            elif was.kernels != now.kernels and now.status == "served":
                before, after = (", ".join(verdict.kernels) or "none" for verdict in (was, now))
                message = f"The kernels of {name_of_target(target)} were {before} and are now {after}."
                yield Change("verdicts", "neutral", name_of_target(target), message, None, was.kernels, now.kernels)

    def _changed_status(self, target: Target, was: Verdict, now: Verdict) -> Iterator[Change | Gap]:
        """The change, unless it comes only of having read more of the new release than of the old."""
        name = name_of_target(target)
        if self.old.options.headers_only:
            by_headers = self._verdict(self.new, target)
            if by_headers and by_headers.status == was.status:
                reason = "It rests on tensor values, and only the last release's headers were read."
                yield Gap(f"the verdict of {name}", reason)
                return
        elif self.requirements.targets and was.status == "served":
            was = self._verdict(self.old, target, scan(self.old, self.workers, False).faults) or was
            if was.status == now.status:
                return
        message = f"The verdict of {name} was {was.status} and is now {now.status}"
        message += f": {now.reason}." if now.reason and now.status != "served" else "."
        yield Change("verdicts", self._effect(was, now), name, message, None, was.status, now.status)

    def _effect(self, was: Verdict, now: Verdict) -> Effect:
        if was.status != "served":
            return "neutral"
        # An engine that nobody named, or one that may serve it after all, is no reason to fail.
        return "stops serving" if self.requirements.targets and now.status != "unknown" else "loss"

    def _verdict(self, audit: Audit, target: Target, scanned: Iterable[Fault] = ()) -> Verdict | None:
        faults = self.requirements.policy.without_selection().apply([*audit.faults, *scanned])
        verdicts, _ = judge_all(audit, [target], faults)
        return next(iter(verdicts), None)


def name_of_target(target: Target) -> str:
    """As in "vllm 0.35 on sm80 at TP 2"."""
    name = f"{target} on {target.gpu.name} at TP {target.tp}"
    return f"{name} with expert parallelism" if target.expert_parallel else name
