"""Which way round a packed embedding is. Dense, it is always [vocabulary, hidden]."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.model import Model

_EMBEDDINGS = ("embed_tokens", "embed_tokens_per_layer", "embed_in", "wte", "word_embeddings", "tok_embeddings")


def is_embedding(module: str) -> bool:
    return roles.leaf(module) in _EMBEDDINGS


def packs_tokens_as_inputs(layout: Layout) -> bool:
    """GPTQModel gives a packed embedding one input for each token. compressed-tensors gives it one output for each."""
    return layout.method is not QuantMethod.COMPRESSED_TENSORS


def has_tokens_as_inputs(model: Model, module: str) -> bool:
    """Whether the module is a packed embedding whose dense weight is [K, N]. For a square one, the layout decides."""
    linear = model.linears.get(module) if is_embedding(module) else None
    if linear is None:
        return False
    spec = linear.spec
    vocabulary = model.config.text.effective.get("vocab_size")
    if spec.inputs != spec.outputs and vocabulary in (spec.inputs, spec.outputs):
        return bool(vocabulary == spec.inputs)
    return packs_tokens_as_inputs(model.layout)


def would_be_turned(model: Model, module: str, layout: Layout) -> bool:
    """Whether it is a packed embedding that this layout's loaders would read the wrong way round."""
    return is_embedding(module) and has_tokens_as_inputs(model, module) != packs_tokens_as_inputs(layout)
