"""Fit the commands that a fix suggests to the checkpoint in hand, so that each would work if it were run.

A rule's fix is written for a GPTQ checkpoint that has no other fault and is read without flags.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.parts_beside import is_part_beside
from gptqkit.formats.rule import FIX_FOR_ENGINE
from gptqkit.validators.advice import ADVISER
from gptqkit.validators.audit import Audit
from gptqkit.validators.findings import Policy
from gptqkit.validators.rules.files import CONFIG_MISSING

_CONVERSION = "`gptqkit convert SRC DST "
_TO_GPTQ = f"{_CONVERSION}--to gptq"
_COMMAND_ON_SOURCE = re.compile(r"`(gptqkit \w+ SRC[^`]*)`")
_BETWEEN_SENTENCES = re.compile(r"(?<=\.) ")
_ASK_VALIDATE = "`gptqkit validate SRC --for vllm` looks for a conversion that cures this."
_SERVED_AS_IT_IS = "The newest vLLM needs no fix. `gptqkit inspect SRC` shows whether another engine does."


def with_workable_fixes(
    faults: Iterable[Fault], audit: Audit, own_faults: Sequence[Fault], policy: Policy
) -> list[Fault]:
    """The faults, each with a fix that suits this checkpoint. `own_faults` are all that it has, whatever its use."""
    workable = cache(_Checkpoint(audit, own_faults, policy.without_selection()).workable)
    return [replace(fault, fix=workable(fault.fix or fault.rule.fix, _stops_conversion(fault))) for fault in faults]


def reading_flags(options: ReadOptions, policy: Policy) -> Iterator[str]:
    """The flags without which a command would read the checkpoint otherwise, or stop at an ignored error."""
    if options.zero_rule:
        yield f"--zero-rule {options.zero_rule}"
    if options.zero_format:
        yield f"--zero-format {options.zero_format}"
    for rule in sorted(policy.ignored, key=str):
        if rule.severity == "error":
            yield f"--ignore {rule.name}"


def _stops_conversion(fault: Fault) -> bool:
    """Whether every conversion refuses a source that has this fault."""
    return fault.is_error and not (fault.config_only or fault.rule is CONFIG_MISSING or is_part_beside(fault))


@dataclass(frozen=True)
class _Checkpoint:
    """What decides whether a conversion would succeed."""

    audit: Audit
    faults: Sequence[Fault]
    policy: Policy

    def workable(self, fix: str, is_obstacle: bool) -> str:
        """The fix, as it applies here. `is_obstacle` is whether its own fault stops a conversion."""
        if _CONVERSION in fix and self._obstacles:
            fix = self._postponed(fix, is_obstacle)
        elif fix == FIX_FOR_ENGINE:
            fix = self._planned_for_vllm
        elif _TO_GPTQ in fix:
            fix = fix.replace(_TO_GPTQ, _CONVERSION + self._goal_of_a_repair())
        flags = list(reading_flags(self.audit.options, self.policy))
        return _COMMAND_ON_SOURCE.sub(lambda command: f"`{' '.join([command[1], *flags])}`", fix)

    @cached_property
    def _obstacles(self) -> list[str]:
        """The names of the rules under which `convert` would refuse the checkpoint."""
        stopping = filter(_stops_conversion, self.policy.apply(self.faults))
        return list(dict.fromkeys(fault.rule.name for fault in stopping))

    def _postponed(self, fix: str, is_obstacle: bool) -> str:
        """The fix without its conversion, and with what must come first."""
        sentences = [sentence for sentence in _BETWEEN_SENTENCES.split(fix) if _CONVERSION not in sentence]
        if not (is_obstacle and sentences):
            obstacles = " and ".join(f"`{name}`" for name in self._obstacles)
            sentences.append(f"First deal with {obstacles}, at which a conversion would stop.")
        return " ".join(sentences)

    def _goal_of_a_repair(self) -> str:
        """The flag of the conversion that changes least. Only `--to gptq` and `--for` accept a wrong config."""
        layout = self.audit.model.layout
        is_mislabelled = any(fault.config_only and fault.is_error for fault in self.policy.apply(self.faults))
        if is_mislabelled and not layout.is_packed:
            return "--for transformers"
        if is_mislabelled or layout.is_gptq:
            return "--to gptq"
        return f"--to {layout.name}"

    @cached_property
    def _planned_for_vllm(self) -> str:
        """The conversions that the planner finds for vLLM, which may have to deal with act-order as well."""
        # Slow to import, and few checkpoints need it.
        from gptqkit.validators.engines.choice import parse_target
        from gptqkit.validators.engines.fixes import ways_to_convert

        adviser = ADVISER.get()
        if adviser is None:
            return _ASK_VALIDATE
        advice = adviser(self.audit, self.faults, self.policy, parse_target("vllm"))
        if not advice.remedies:
            return advice.otherwise
        if not any(remedy.rewrites or remedy.choice for remedy in advice.remedies):
            return _SERVED_AS_IT_IS
        return f"{ways_to_convert(advice.remedies)} `--for` takes other engines too."
