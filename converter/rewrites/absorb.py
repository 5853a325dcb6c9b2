"""Divide AWQ's activation scales into the down projection, for an output whose loader would not apply them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.moves import Scaling
from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import FLOAT16, FLOAT64, Array, DType, all_finite, name_of, rounded, widened
from gptqkit.formats.layer import Layer
from gptqkit.formats.layouts.dense import dense_weight
from gptqkit.formats.loader_tensors import activation_scales, applied_activation_scales
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import ComputedTensor, Tensor, row_ranges

_DETAIL = "AWQ's activation scales divided into the down projection"


def absorb_activation_scales(draft: Draft, dense_dtype: DType | None, *, headers_only: bool) -> Draft:
    """Remove each tensor of activation scales that is all ones, or that its down projection can take in.

    Given `dense_dtype`, the down projection is stored in that type, with one rounding. Otherwise only its scales may
    change, and exactly. With `headers_only`, for a dry run, the activation scales are taken to be ones.
    """
    applied = applied_activation_scales(draft.model)
    for down, name in activation_scales(draft.model).items():
        scales = draft.model.tensors[name]
        divisors = np.ones(scales.shape) if headers_only else widened(scales.read()).astype(FLOAT64)
        if (divisors == 1).all():
            draft = _without(draft, name).noting(RewriteKind.DROP_INERT, "activation scales that are all ones")
        elif down not in applied or not (all_finite(divisors) and divisors.all()):
            continue  # the source's own loader ignores them, or no quotient is a number
        elif dense_dtype is not None:
            draft = _absorbed_as_dense(_without(draft, name), down, divisors, dense_dtype)
        elif linear := _with_divided_scales(draft.model.linears.get(down), divisors):
            draft = _noting_absorbed(_without(draft, name).replacing({down: linear}), down, divisors)
    return draft


def _noting_absorbed(draft: Draft, down: str, divisors: Array) -> Draft:
    """Nothing divides the channels any more, so they reach the down projection that much larger."""
    return draft.moving([Scaling(RewriteKind.ABSORB, down, divisors)]).noting(RewriteKind.ABSORB, _DETAIL)


def _without(draft: Draft, name: str) -> Draft:
    """The draft without one module or tensor."""
    linears = dict(draft.model.linears)
    tensors = dict(draft.model.tensors)
    linears.pop(name, None)
    tensors.pop(name, None)
    return draft.with_weights(linears, tensors)


def _absorbed_as_dense(draft: Draft, down: str, divisors: Array, dtype: DType) -> Draft:
    """The draft with this module divided, and stored dense."""
    weight = _divided_weight(draft.model, down, divisors, dtype)
    if down in draft.model.linears:
        draft = _without(draft, down).noting(RewriteKind.STORE_DENSE, f"every packed module, as {name_of(dtype)}")
    return _noting_absorbed(draft.replacing({f"{down}.weight": weight}), down, divisors)


def _divided_weight(model: Model, down: str, divisors: Array, dtype: DType) -> Tensor:
    """The module's exact weight over the divisors, rounded once."""
    module = model.module(down)
    assert module is not None
    exact = dense_weight(module, FLOAT64, model.decoder_type) if isinstance(module, Linear) else module
    inputs_first = roles.stores_inputs_first(model.decoder_type, down)

    def blocks() -> Iterator[Array]:
        for (start, stop), block in zip(row_ranges(exact.shape), exact.blocks(), strict=True):
            of_block = divisors[start:stop, None] if inputs_first else divisors
            yield rounded(widened(block) / of_block, dtype)

    return ComputedTensor(dtype, exact.shape, exact.file, blocks)


def _with_divided_scales(linear: Linear | None, divisors: Array) -> Linear | None:
    """The packed module with its scales divided. None unless each group has one divisor, and no quotient loses bits."""
    if linear is None:
        return None
    groups = linear.groups()
    by_group = np.ones((len(groups.scales), 1))
    by_group[groups.g_idx, 0] = divisors
    if (by_group[groups.g_idx, 0] != divisors).any():
        return None

    def divided(scales: Array) -> Array:
        return rounded(widened(scales) / by_group, scales.dtype)

    def divided_layer() -> Layer:
        layer = linear.layer()
        return replace(layer, scales=divided(layer.scales))

    quotients = widened(divided(groups.scales))
    if (quotients * by_group != widened(groups.scales)).any():
        return None
    in_float16 = rounded(quotients, FLOAT16)
    fit_float16 = all_finite(in_float16) and np.count_nonzero(in_float16) == np.count_nonzero(quotients)
    return linear.derive(linear.spec._replace(scales_fit_fp16=bool(fit_float16)), divided_layer)
