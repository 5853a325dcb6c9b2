"""Drop tensors that play no part in the model's function."""

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.rewrite_kinds import RewriteKind


def drop_inert(draft: Draft, *, headers_only: bool, rotary_buffers: bool) -> Draft:
    """Drop all-zero biases that the architecture lacks and, if asked, the rotary buffers.

    With `headers_only`, for a dry run, such biases are taken to be zero.
    """
    blueprint = draft.blueprint
    if blueprint is None:
        return draft
    details = {}
    for name, tensor in draft.model.tensors.items():
        module, _, part = name.rpartition(".")
        is_surplus_bias = part == "bias" and blueprint.lacks_bias(module)
        if is_surplus_bias and (headers_only or all_zero(tensor.read())):
            details[name] = "all-zero biases that the architecture lacks"
        elif rotary_buffers and name.endswith("rotary_emb.inv_freq"):
            details[name] = "rotary buffers, which engines compute from the config"
    kept = {name: tensor for name, tensor in draft.model.tensors.items() if name not in details}
    return draft.with_weights(draft.model.linears, kept).noting_each(RewriteKind.DROP_INERT, details.values())
