"""Tell from the codes whether asymmetric zero points are stored as v1 or as v2.

Weights centre on zero, so codes centre on their zero points. One whole step off means the other format.
Symmetric zero points show their format by themselves, and the reader checks those.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.rules import ZERO_CONVENTION
from gptqkit.formats.model import Linear, Model
from gptqkit.validators.rules.payload import sample_codes
from gptqkit.validators.rules.subject import Subject

_SAMPLED_MODULES = 7
# Fewer codes give too noisy a mean.
_ENOUGH_CODES = 4096
# Taking unrelated zero points from the codes adds all their variance. Up to this share counts as related.
_UNRELATED_VARIANCE_SHARE = 0.25
# How far from a whole step, in steps, the mean of all the samples may lie, and that of each.
_OVERALL_TOLERANCE = 0.3
_MODULE_TOLERANCE = 0.35
_STANDARD_ERRORS = 4


class _Misreading(NamedTuple):
    """What the wrong label does: the format that the tensors really have, and every weight's shift in steps."""

    true_format: str
    shift: int


# By the format that the config states. Reading v2 as v1 adds one to each zero point, so the weights fall.
_MISREADINGS = {"v1": _Misreading("v2", -1), "v2": _Misreading("v1", +1)}


class _Centre(NamedTuple):
    """The mean of a module's weights in steps, with its standard error."""

    mean: float
    error: float


def check_asymmetric_convention(subject: Subject) -> Iterator[Fault]:
    """Report a `checkpoint_format` under which the weights lie one step from zero."""
    model = subject.model
    stated = model.layout.zero_format
    if stated is None or subject.options.zero_format or subject.options.headers_only:
        return
    sampled = _sample_modules(model)
    centres = [centre for linear in sampled if (centre := _centre_of(linear))]
    if 2 * len(centres) <= len(sampled):
        return  # most of the modules show nothing

    misreading = _MISREADINGS[stated]
    each_is_shifted = all(_is_near(centre, misreading.shift) for centre in centres)
    mean = float(np.mean([centre.mean for centre in centres]))
    if each_is_shifted and abs(mean - misreading.shift) <= _OVERALL_TOLERANCE:
        yield _wrong_format(sampled[0], stated, misreading.true_format, mean)


def _sample_modules(model: Model) -> list[Linear]:
    """A few asymmetric modules, spread evenly through the model."""
    asymmetric = [linear for linear in model.linears.values() if not linear.spec.symmetric]
    stride = max(len(asymmetric) // _SAMPLED_MODULES, 1)
    return asymmetric[::stride][:_SAMPLED_MODULES]


def _centre_of(linear: Linear) -> _Centre | None:
    """Where a sample of the module's weights centres, or None if it cannot show that."""
    sample = sample_codes(linear.layer())
    steps = sample.codes - sample.zeros
    if steps.size < _ENOUGH_CODES:
        return None
    # Codes that do not follow their zero points, as in random test data, show nothing.
    if steps.var() >= sample.codes.var() + _UNRELATED_VARIANCE_SHARE * sample.zeros.var():
        return None
    return _Centre(float(steps.mean()), float(steps.std()) / steps.size**0.5)


def _is_near(centre: _Centre, shift: int) -> bool:
    return abs(centre.mean - shift) <= _MODULE_TOLERANCE + _STANDARD_ERRORS * centre.error


def _wrong_format(linear: Linear, stated: str, found: str, mean: float) -> Fault:
    message = (
        f"`checkpoint_format` says {stated}, but read so, the weights lie {mean:+.2f} steps from zero on average."
        f" The zero points look like {found}."
    )
    fix = f"Add `--zero-format {found}` to read them so, or `--zero-format {stated}` to keep the label."
    data = {"stated": stated, "found": found}
    return linear.fault(ZERO_CONVENTION, message, "zeros", fix=fix, cause="weights off centre", data=data)


CHECKS = (check_asymmetric_convention,)
