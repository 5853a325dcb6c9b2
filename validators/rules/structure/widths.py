"""Check the widths that a decoder's common names fix: those of the residual stream, and those within an MLP."""

import re
from collections.abc import Iterator

from gptqkit.formats.faults import Fault
from gptqkit.validators.rules.structure import faults
from gptqkit.validators.rules.structure.declared import Count
from gptqkit.validators.rules.structure.stacks import Members, Stack, Stored

_BLOCK = r"(self_attn|self_attention|attn|attention|mlp|feed_forward|ffn)"
_WRITES_THE_STREAM = re.compile(
    rf"{_BLOCK}\.(o_proj|out_proj|c_proj|dense|wo|down_proj|dense_4h_to_h|fc2|fc_out)\.weight"
    r"|(post_attention_layernorm|ln_1|ln_2|attention_norm|ffn_norm)\.weight"
)
_READS_THE_STREAM = re.compile(
    rf"{_BLOCK}\.([qkv]_proj|qkv_proj|c_attn|query_key_value|wqkv|W_pack|gate_proj|up_proj|gate_up_proj|c_fc"
    r"|dense_h_to_4h|fc1|fc_in)\.weight|input_layernorm\.weight"
)


def check_hidden_size(stack: Stack, hidden: Count) -> Iterator[Fault]:
    """What reads or writes the residual stream must be as wide as the hidden size."""
    for number, layer in stack.layers.items():
        for name, stored in layer.members.items():
            if stored.shape is None or len(stored.shape) not in (1, 2):
                continue
            if _WRITES_THE_STREAM.fullmatch(name):
                found = stored.shape[0]
                allowed = {hidden.value}
            elif _READS_THE_STREAM.fullmatch(name):
                found = stored.shape[-1]
                allowed = {hidden.value, 2 * hidden.value}  # some layers read the embedding beside the stream
            else:
                continue
            # A dense matrix may be stored inputs first.
            sides = {found} if stored.packed else set(stored.shape)
            if allowed.isdisjoint(sides):
                yield faults.miscounted(f"{stack.root}.{number}.{name}", hidden, found)


def check_mlps(stack: Stack) -> Iterator[Fault]:
    """The three projections of a gated MLP must have the same sides."""
    for number, layer in stack.layers.items():
        for name in layer.members:
            if name.endswith(".gate_proj.weight"):
                block = name.removesuffix(".gate_proj.weight")
                yield from _check_gated_mlp(f"{stack.root}.{number}", block, layer.members)


def _check_gated_mlp(layer: str, block: str, members: Members) -> Iterator[Fault]:
    names = [f"{block}.{leaf}.weight" for leaf in ("gate_proj", "up_proj", "down_proj")]
    trio = {name: members.get(name, Stored(None)) for name in names}
    sizes = [stored.sizes for stored in trio.values()]
    if None in sizes:
        return
    for name, stored in trio.items():
        others = [other for other in trio.values() if other.sizes != stored.sizes]
        if len(others) == len(trio) - 1:
            yield faults.misshapen(f"{layer}.{name}", stored.sizes or (), others[0].sizes or (), "the rest of its MLP")
            return
