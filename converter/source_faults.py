"""How the faults of a source bear on a conversion: some are cured by it, some corrected, and some stop it."""

from collections.abc import Iterable
from dataclasses import replace

from gptqkit.converter.request import Request
from gptqkit.formats.containers.rules import DUPLICATE_TENSOR, INDEX_STALE
from gptqkit.formats.faults import Fault, errors_among
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.parts_beside import is_part_beside
from gptqkit.formats.rule import Cure
from gptqkit.validators.engines.target import names_of
from gptqkit.validators.rules.corrected import corrected
from gptqkit.validators.rules.files import CONFIG_MISSING, FILE_LAYOUT, METADATA_MISSING
from gptqkit.validators.rules.groups import ZERO_AMBIGUOUS
from gptqkit.validators.rules.names import PREFIX_WRONG

_CURED_BY_NEW_SHARDS = (DUPLICATE_TENSOR, FILE_LAYOUT, INDEX_STALE, METADATA_MISSING)


def as_reported(faults: Iterable[Fault], request: Request) -> list[Fault]:
    """The source's faults as this conversion reports them. Any error among them stops it."""
    treated = [_treated(fault, request) for fault in request.policy.apply(faults)]
    return [fault for fault in treated if fault is not None]


def as_reported_if_unchanged(faults: Iterable[Fault], request: Request) -> list[Fault]:
    """As `as_reported`, for an output that has the source's label and tensors, and so most of its faults."""
    reported = []
    for fault in request.policy.apply(faults):
        if fault.rule in _CURED_BY_NEW_SHARDS or is_part_beside(fault):
            reported += as_reported([fault], request)
        elif fault.is_error and not errors_among(as_reported([fault], request)):
            reported.append(_left_in_the_output(fault, request))
        else:
            reported.append(fault)
    return reported


def _left_in_the_output(fault: Fault, request: Request) -> Fault:
    """The warning that stands for an error of the label, to which the engine has no objection."""
    engines = names_of(request.targets)
    message = f"The label is kept, since {engines} is not known to mind this ({fault.rule.name}): {fault.message}"
    fix = "For other engines, `gptqkit convert SRC DST --to gptq` writes a true label."
    cause = f"{fault.rule.name} {fault.cause}"
    return Fault(LAYOUT_CAVEAT, message, fault.file, fault.tensor, fix=fix, cause=cause, data=fault.data)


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
    if rule.cured_by is Cure.CONVERSION_FOR_AN_ENGINE and request.targets and not fault.is_error:
        return None
    return fault
