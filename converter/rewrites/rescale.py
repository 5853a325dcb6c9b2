"""Trade a power of two between an MLP's up and down projections, as a probe's report asks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.hidden_channels import whole_mlps
from gptqkit.converter.rewrites.moves import Scaling
from gptqkit.formats.architectures.blueprint import Mlp
from gptqkit.formats.containers.json_file import Json, as_object, read_object
from gptqkit.formats.dtypes import Array, name_of, rounded, widened
from gptqkit.formats.faults import CannotRunError, CheckpointError, unreadable
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.sources.folder import LocalFile
from gptqkit.formats.tensor import Tensor, mapped
from gptqkit.validators.probe.rules import KERNEL_OVERFLOW

# For each down projection, the power of two by which to multiply some of its groups.
Exponents: TypeAlias = Mapping[str, Mapping[int, int]]

# float16 spans 2^-24 to 2^16, so no scale survives a larger move.
_LARGEST_EXPONENT = 40
_FIX_BY_PROBING = (
    "Probe the checkpoint with your `--for` and `--gpu`, and save the report with `-o` and `--format json`."
)


def read_exponents(path: Path) -> Exponents:
    """Read the `rescale` list of a probe's report. Each entry has a `module`, a `group` and an `exponent`."""
    try:
        report = read_object(LocalFile(path, path.name))
    except CheckpointError as error:
        raise CannotRunError(f"{path}: {error}", _FIX_BY_PROBING) from None
    entries = report.get("rescale")
    if entries == [] and _reports_overflow(report):
        raise CannotRunError(f"{path} reports an overflow that no rescale cures.", "Follow the fix that it gives.")
    if not isinstance(entries, list) or not all(_is_valid(as_object(entry)) for entry in entries):
        raise CannotRunError(f"{path} has no valid `rescale` list.", _FIX_BY_PROBING)
    exponents: dict[str, dict[int, int]] = {}
    for entry in entries:
        by_group = exponents.setdefault(entry["module"], {})
        by_group[entry["group"]] = entry["exponent"]
    return exponents


def _reports_overflow(report: Json) -> bool:
    findings = report.get("findings")
    if not isinstance(findings, list):
        return False
    return any(as_object(finding).get("rule") == KERNEL_OVERFLOW.name for finding in findings)


def _is_valid(entry: Json) -> bool:
    # Exact types, since `isinstance` takes true for an integer.
    types = [type(entry.get(key)) for key in ("module", "group", "exponent")]
    return types == [str, int, int] and abs(entry["exponent"]) <= _LARGEST_EXPONENT


def rescale(draft: Draft, exponents: Exponents) -> Draft:
    """Multiply groups of a down projection by 2^p, and the up outputs that feed them by 2^-p.

    The function is the same, and the activations between the two shrink by 2^p.
    Raises CheckpointError where a scale or a bias would lose bits.
    """
    if not exponents:
        return draft
    linear_in_up = {mlp.down: mlp for mlp in whole_mlps(draft) if mlp.can_rescale}
    replacements: dict[str, Linear | Tensor] = {}
    moves = []
    for name, by_group in exponents.items():
        mlp = linear_in_up.get(name)
        if mlp is None or not _can_rescale(draft.model, mlp, by_group):
            message = "The probe's report names it, but it is not the packed down projection of a gated MLP here."
            fix = "Probe this checkpoint again."
            raise unreadable(LAYOUT_UNSUPPORTED, message, tensor=name, fix=fix, cause="nothing to rescale")
        if any(by_group.values()):
            group_factors = _group_factors(draft.model.linears[name], by_group)
            channel_factors = 1 / group_factors[draft.model.linears[name].groups().g_idx]
            replacements |= _rescaled_mlp(draft.model, mlp, group_factors, channel_factors)
            moves.append(Scaling(RewriteKind.RESCALE, name, channel_factors))
    detail = "a power of two moved from up_proj to down_proj"
    return draft.replacing(replacements).moving(moves).noting(RewriteKind.RESCALE, detail, len(moves))


def _can_rescale(model: Model, mlp: Mlp, by_group: Mapping[int, int]) -> bool:
    """Whether up and down are packed, and down has the groups that are named."""
    down = model.linears.get(mlp.down)
    if down is None or mlp.up not in model.linears:
        return False
    return all(0 <= group < down.spec.groups for group in by_group)


def _group_factors(down: Linear, by_group: Mapping[int, int]) -> Array:
    """The factor on each group of the down projection."""
    factors = np.ones(down.spec.groups)
    for group, exponent in by_group.items():
        factors[group] = np.exp2(exponent)
    return factors


def _rescaled_mlp(model: Model, mlp: Mlp, group_factors: Array, channel_factors: Array) -> dict[str, Linear | Tensor]:
    """The MLP's down projection, its up projection and that one's bias, rescaled."""
    down = model.linears[mlp.down]
    up = model.linears[mlp.up]
    # In a fused gate and up, gate's outputs come first and stay as they are.
    gate_factors = np.ones((mlp.copies - 1) * len(channel_factors))
    output_factors = np.concatenate([gate_factors, channel_factors])

    replacements: dict[str, Linear | Tensor] = {
        down.name: _rescaled_module(down, group_factors[:, None]),
        up.name: _rescaled_module(up, output_factors),
    }
    if bias := model.tensors.get(f"{up.name}.bias"):
        multiply = partial(_exactly_times, up, output_factors)
        multiply(bias.read())  # refuse now, before anything is written
        replacements[f"{up.name}.bias"] = mapped(bias, bias.dtype, multiply)
    return replacements


def _rescaled_module(linear: Linear, factors: Array) -> Linear:
    """The module with its scales multiplied by `factors`."""

    def rescaled_layer() -> Layer:
        layer = linear.layer()
        return replace(layer, scales=_exactly_times(linear, factors, layer.scales))

    _exactly_times(linear, factors, linear.groups().scales)  # refuse now, before anything is written
    return linear.derive(linear.spec, rescaled_layer)


def _exactly_times(linear: Linear, factors: Array, values: Array) -> Array:
    """Multiply a module's scales or biases in their own type. Raises CheckpointError if any product is rounded."""
    exact = widened(values) * factors  # in float64, where it can neither overflow nor vanish
    result = rounded(exact, values.dtype)
    if lost := int(np.count_nonzero(widened(result) != exact)):
        fault = linear.fault(
            LAYOUT_UNSUPPORTED,
            f"The rescale would cost {lost:,} of its {name_of(values.dtype)} scales or biases some bits.",
            "scales",
            fix="Serve it with a kernel that sums in float32, such as Marlin.",
            fatal=True,
            cause="inexact rescale",
            data={"lost": lost},
        )
        raise CheckpointError(fault)
    return result
