"""Trade a power of two between an MLP's up and down projections, as a probe's report asks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.mlp import whole_mlps
from gptqkit.formats.architectures.roles import copies_in
from gptqkit.formats.containers.json_file import as_object, read_object
from gptqkit.formats.dtypes import Array, name_of, rounded, widened
from gptqkit.formats.faults import CannotRunError, CheckpointError, Fault
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.rules import LAYOUT_UNSUPPORTED
from gptqkit.formats.model import Linear
from gptqkit.formats.sources.folder import LocalFile
from gptqkit.formats.tensor import mapped
from gptqkit.validators.probe.rules import KERNEL_OVERFLOW

_LARGEST_EXPONENT = 40


def read_exponents(path: Path) -> dict[str, dict[int, int]]:
    """The report's `rescale` list, each entry a `module`, a `group` and an `exponent`."""
    fix = "Give the output of `gptqkit probe SRC --for ENGINE --gpu G --format json`."
    try:
        report = read_object(LocalFile(path, path.name))
    except CheckpointError as error:
        raise CannotRunError(f"{path}: {error}", fix) from None
    entries, findings = report.get("rescale"), report.get("findings")
    rules = [as_object(finding).get("rule") for finding in findings] if isinstance(findings, list) else []
    if entries == [] and KERNEL_OVERFLOW.name in rules:
        raise CannotRunError(f"{path} reports an overflow that no rescale cures.", "Follow the fix that it gives.")
    exponents: dict[str, dict[int, int]] = {}
    for entry in map(as_object, entries if isinstance(entries, list) else [None]):
        values = [entry.get(key) for key in ("module", "group", "exponent")]
        if list(map(type, values)) != [str, int, int] or abs(entry["exponent"]) > _LARGEST_EXPONENT:
            raise CannotRunError(f"{path} has no valid `rescale` list.", fix)
        exponents.setdefault(entry["module"], {})[entry["group"]] = entry["exponent"]
    return exponents


def rescale(draft: Draft, exponents: Mapping[str, Mapping[int, int]]) -> None:
    """Multiply groups of a down projection by 2^p and the up outputs that feed them by 2^-p.

    `exponents` maps a down projection to p for each of its groups. The function is the same, and the activations
    between the two shrink by 2^p. Raises where a scale would lose bits.
    """
    model, mlps = draft.model, {mlp.down: mlp for mlp in whole_mlps(draft) if mlp.gated}
    for name, by_group in exponents.items():
        down, mlp = model.linears.get(name), mlps.get(name)
        up = model.linears.get(mlp.feeders[-1]) if mlp else None
        if down is None or up is None or not all(0 <= group < down.spec.groups for group in by_group):
            message = "The probe's report names it, but it is not the packed down projection of a gated MLP here."
            raise CheckpointError(Fault(LAYOUT_UNSUPPORTED, message, None, name, "Probe this checkpoint again.", True))
        factors = np.ones(down.spec.groups)
        factors[list(by_group)] = np.exp2(list(by_group.values()))
        inverse = 1 / factors[down.groups().g_idx]
        inverse = np.concatenate([np.ones_like(inverse)] * (copies_in(up.name) - 1) + [inverse])
        for linear, factor in ((down, factors[:, None]), (up, inverse)):
            times = partial(_exactly_times, linear, factor)
            times(linear.groups().scales)
            model.linears[linear.name] = linear.derive(linear.spec, partial(_with_scales, linear, times))
        if bias := model.tensors.get(f"{up.name}.bias"):
            times = partial(_exactly_times, up, inverse)
            times(bias.read())
            model.tensors[f"{up.name}.bias"] = mapped(bias, bias.dtype, times)
        draft.note("rescale", "a power of two moved from up_proj to down_proj")


def _with_scales(linear: Linear, change: Callable[[Array], Array]) -> Layer:
    layer = linear.layer()
    return replace(layer, scales=change(layer.scales))


def _exactly_times(linear: Linear, factors: Array, values: Array) -> Array:
    exact = widened(values) * factors  # in float64, where it can neither overflow nor vanish
    result = rounded(exact, values.dtype)
    if lost := int(np.count_nonzero(widened(result) != exact)):
        message = f"The rescale would cost {lost:,} of its {name_of(values.dtype)} scales or biases some bits."
        fix = "Serve it with a kernel that sums in float32, such as Marlin."
        raise CheckpointError(linear.fault(LAYOUT_UNSUPPORTED, message, "scales", fix=fix, fatal=True))
    return result
