"""Draft layers, for multi-token prediction (MTP). transformers drops them, so these follow vLLM's `*_mtp.py`.

A draft layer is a decoder layer, fed by a projection of the next token's embedding and the last hidden state.
Its MLPs take their widths from the decoder's settings, so a repair that changes those must change them too.
"""

from collections.abc import Callable
from functools import partial

from gptqkit.formats.architectures import parts
from gptqkit.formats.architectures.blueprint import Size
from gptqkit.formats.architectures.builder import Builder

TITLE = "draft layers"
# Published models have one to three.
_MOST_LAYERS = 64
# No layer of the decoder's own has these.
_ONLY_IN_A_DRAFT = ("eh_proj", "enorm", "hnorm")
_OWN_ROOT = "mtp"

AddLayer = Callable[[Builder, str, int], None]


def decoder_with_numbered_drafts(add_layer: AddLayer) -> Callable[[Builder], None]:
    """A family's `build` for the usual frame, with drafts numbered on from the last layer, as DeepSeek V3 has them."""
    decoder = parts.decoder(add_layer)

    def build(model: Builder) -> None:
        decoder(model)
        stack = f"{model.root('model.', 'embed_tokens')}layers"
        first = model.blueprint.stacks[stack].value
        declared = model.config.size("num_nextn_predict_layers", 0, limit=_MOST_LAYERS)
        for number in range(first, first + _MOST_LAYERS):
            layer = f"{stack}.{number}"
            is_stored = any(f"{layer}.{name}" in model.stored for name in _ONLY_IN_A_DRAFT)
            if number >= first + declared and not is_stored:
                break
            model.part(TITLE, (layer,), partial(_numbered_draft, number=number, add_layer=add_layer))

    return build


def _numbered_draft(model: Builder, layer: str, number: int, add_layer: AddLayer) -> None:
    add_layer(model, layer, number)
    model.norm(f"{layer}.enorm")
    model.norm(f"{layer}.hnorm")
    _joining_projection(model, f"{layer}.eh_proj")
    model.norm(f"{layer}.shared_head.norm")
    _embedding_if_stored(model, f"{layer}.embed_tokens")
    head = f"{layer}.shared_head.head"
    if head in model.stored:  # otherwise engines use the decoder's
        model.projection(head, model.hidden, model.size("vocab_size"))


def drafts_under_mtp(model: Builder, count_key: str, add_layer: AddLayer) -> None:
    """Drafts in a stack of their own, as Qwen has them. It stays at the top level, even inside a wrapper."""
    count = model.size(count_key, 0, limit=_MOST_LAYERS)
    if not count.value:
        count = Size(_count_undeclared(model), "the stored draft layers")
    if count.value:
        model.part(TITLE, (_OWN_ROOT,), partial(_own_stack, count=count, add_layer=add_layer))


def _count_undeclared(model: Builder) -> int:
    """How many draft layers a checkpoint has whose config declares none. Any tensor of theirs calls for one."""
    stored = [name for name in model.stored if name.startswith(f"{_OWN_ROOT}.")]
    if not stored:
        return 0
    count = 1
    while count < _MOST_LAYERS and any(name.startswith(f"{_OWN_ROOT}.layers.{count}.") for name in stored):
        count += 1
    return count


def _own_stack(model: Builder, root: str, count: Size, add_layer: AddLayer) -> None:
    model.norm(f"{root}.pre_fc_norm_embedding")
    model.norm(f"{root}.pre_fc_norm_hidden")
    _joining_projection(model, f"{root}.fc")
    model.blueprint.stacks[f"{root}.layers"] = count
    for number in range(count.value):
        add_layer(model, f"{root}.layers.{number}", number)
    model.norm(f"{root}.norm")
    _embedding_if_stored(model, f"{root}.embed_tokens")


def _joining_projection(model: Builder, name: str) -> None:
    """The module that makes one hidden state of an embedding and a hidden state."""
    hidden = model.hidden
    model.projection(name, Size(2 * hidden.value, f"2 x {hidden.source}"), hidden)


def _embedding_if_stored(model: Builder, name: str) -> None:
    """A draft's own copy of the embedding. Without it, engines use the decoder's."""
    if name in model.stored:
        model.tensor(f"{name}.weight", model.config.size("vocab_size"), model.hidden.value)
