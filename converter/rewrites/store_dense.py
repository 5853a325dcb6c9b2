"""Store packed modules as ordinary float weights, which costs one rounding."""

from collections import Counter
from collections.abc import Collection

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, DType, name_of
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.dense import dense_weight_in
from gptqkit.formats.layouts.packed_embedding import is_embedding, would_be_turned
from gptqkit.formats.model import Model
from gptqkit.formats.rewrite_kinds import RewriteKind


def store_dense(draft: Draft, modules: Collection[str], why: str, dtype: DType | None = None) -> Draft:
    """Dequantize the modules to `dtype`, or else to the type that loses least. `why` goes on the record."""
    if not modules:
        return draft
    model = draft.model
    linears = dict(model.linears)
    tensors = dict(model.tensors)
    specs = [linears.pop(name).spec for name in modules]
    dtypes = {spec: dtype or draft.dtype or _closest_dtype(model, spec) for spec in set(specs)}
    for name, spec in zip(modules, specs, strict=True):
        tensors[f"{name}.weight"] = dense_weight_in(model, name, dtypes[spec])
    draft = draft.with_weights(linears, tensors)
    for spec, count in Counter(specs).items():
        draft = draft.noting(RewriteKind.STORE_DENSE, f"{why}, as {name_of(dtypes[spec])}", count)
    return draft


def store_unfit_embeddings(draft: Draft, layout: Layout) -> Draft:
    """Dequantize each packed embedding that the layout has no place for, or that its loaders would read transposed."""
    model = draft.model
    embeddings = [name for name in model.linears if is_embedding(name)]
    if not layout.is_workspace:
        embeddings = [name for name in embeddings if would_be_turned(model, name, layout)]
    return store_dense(draft, embeddings, f"an embedding that {layout.name} cannot hold as it is packed")


def with_fused_parts(model: Model, modules: Collection[str]) -> list[str]:
    """The packed modules that are among these, or that engines join with one of them."""
    served = {roles.served_name(name) for name in modules}
    return [name for name in model.linears if roles.served_name(name) in served]


def _closest_dtype(model: Model, spec: Spec) -> DType:
    # float16 keeps three more bits than bfloat16, and engines cast dense weights as they load them.
    if model.dtype == BFLOAT16 and spec.scale_dtype == FLOAT16 and spec.scales_fit_fp16:
        return FLOAT16
    return model.dtype
