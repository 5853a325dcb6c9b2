"""How the faults of a source bear on a conversion: some are cured by it, some corrected, and some stop it."""

from collections.abc import Iterable
from dataclasses import replace

from gptqkit.converter.request import Request
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.parts_beside import is_part_beside
from gptqkit.formats.rule import Cure
from gptqkit.validators.rules.corrected import corrected
from gptqkit.validators.rules.files import CONFIG_MISSING
from gptqkit.validators.rules.groups import ZERO_AMBIGUOUS
from gptqkit.validators.rules.names import PREFIX_WRONG


def as_reported(faults: Iterable[Fault], request: Request) -> list[Fault]:
    """The source's faults as this conversion reports them. Any error among them stops it."""
    treated = [_treated(fault, request) for fault in request.policy.apply(faults)]
    return [fault for fault in treated if fault is not None]


def _treated(fault: Fault, request: Request) -> Fault | None:
    """What to report in place of a fault that counts, or None if the output leaves it behind."""
    rule = fault.rule
    if rule.cured_by is Cure.ANY_CONVERSION or is_part_beside(fault):
        return None
    if rule is PREFIX_WRONG or (fault.config_only and request.corrects_config):
        return corrected(fault)
    if rule is CONFIG_MISSING:
        message = "The source has no config.json, so no engine can load the output."
        fix = "Put the model's config.json beside the source, and convert again."
        return Fault(LAYOUT_CAVEAT, message, fix=fix, cause="no config")
    if rule is ZERO_AMBIGUOUS:
        return replace(fault, fix="None needed: the output has one reading.")
    if rule in request.policy.ignored:
        return replace(fault, message=f"{fault.message} This one cannot be ignored.")
    if rule.cured_by is Cure.CONVERSION_FOR_AN_ENGINE and request.target and not fault.is_error:
        return None
    return fault
