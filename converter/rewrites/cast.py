"""Round a model to another float type."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.converter.rewrites.scheme import with_spec
from gptqkit.formats.dtypes import FLOAT32, DType, is_float, name_of, rounded
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import mapped


def cast_tensors(draft: Draft, dtype: DType) -> Draft:
    """Round the unquantized float tensors to `dtype`, and name it in the config. `cast_scales` does the rest."""
    tensors = draft.model.tensors
    largest = max(tensors.values(), key=lambda tensor: tensor.nbytes, default=None)
    # float32 in a 16-bit model, such as a router's correction bias, was kept so on purpose.
    keeps_float32 = largest is not None and largest.dtype != FLOAT32
    replacements = {}
    details = []
    for name, tensor in tensors.items():
        if tensor.dtype == FLOAT32 and keeps_float32:
            continue
        if is_float(tensor.dtype) and tensor.dtype != dtype:
            replacements[name] = mapped(tensor, dtype, partial(rounded, dtype=dtype))
            details.append(f"tensors from {name_of(tensor.dtype)} to {name_of(dtype)}")
    config = draft.model.config.with_dtype(dtype)
    draft = replace(draft, dtype=dtype)
    return draft.replacing(replacements).with_config(config).noting_each(RewriteKind.CAST, details)


def cast_scales(draft: Draft, exempt: Collection[str] = ()) -> Draft:
    """Round the packed modules' scales to the float type that was asked for, if any. Requantizing chose its own."""
    dtype = draft.dtype
    if dtype is None:
        return draft
    replacements = {}
    details = []
    for name, linear in draft.model.linears.items():
        if linear.spec.scale_dtype != dtype and name not in draft.lossy and name not in exempt:
            replacements[name] = with_spec(linear, linear.spec._replace(scale_dtype=dtype))
            details.append(f"scales from {name_of(linear.spec.scale_dtype)} to {name_of(dtype)}")
    return draft.replacing(replacements).noting_each(RewriteKind.CAST, details)
