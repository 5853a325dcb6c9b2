"""Check that like layers hold like tensors, of like shapes.

Layers differ by design in many ways, but nearly always by having other tensors, not just fewer. So a layer is suspect
only where one of its blocks is another layer's with something taken away.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from gptqkit.formats.faults import Fault
from gptqkit.validators.rules.structure import faults
from gptqkit.validators.rules.structure.stacks import Members, Stack, StoredLayer

# No design drops one of these and keeps the rest of its block. Keys and values may come from another layer.
_NEEDED_BY_ITS_BLOCK = re.compile(
    r"(.+\.)?"
    r"(q_proj|o_proj|qkv_proj|qkv|gate_proj|up_proj|gate_up_proj|down_proj|out_proj|in_proj|query_key_value|dense"
    r"|dense_h_to_4h|dense_4h_to_h|c_attn|c_proj|c_fc|fc1|fc2|fc_in|fc_out|w1|w2|w3|wq|wo|wqkv|W_pack|Wqkv|query"
    r"|q_a_proj|q_b_proj|kv_b_proj|gate|router)(\.weight)?|experts"
)
_USUAL_NORMS = re.compile(
    r"(input_layernorm|post_attention_layernorm|ln_1|ln_2|attention_norm|ffn_norm|norm1|norm2)\.weight"
)
_USUAL_BLOCKS = ("self_attn", "mlp")
_NORM = re.compile(r"norm|(^|_)ln")
# This many layers must agree before one that differs is taken to be wrong.
_ENOUGH_TO_AGREE = 2
# A layer is compared as its blocks, and as two views of the whole.
_OWN_TENSORS = "own tensors"
_BLOCKS = "list of blocks"


class _Lack(NamedTuple):
    """What one layer lacks of a block, or of a view of the whole, beside some others."""

    number: int
    view: str
    names: frozenset[str]
    fuller: list[int]  # the layers that have them
    alike: list[int]  # the layers that lack them, this one among them


def check_layers(stack: Stack, labels: Mapping[int, str], embedding_is_normed: bool = False) -> Iterator[Fault]:
    """Compare the layers that `labels` has. Those with different labels are told apart by the config."""
    layers = {number: stack.layers[number] for number in sorted(labels) if number in stack.layers}
    views = _views(layers)
    for lack in _lacks(views):
        for name in sorted(lack.names):
            if lack.number == 0 and _first_layer_may_lack(name, embedding_is_normed):
                continue
            if lack.view == _OWN_TENSORS and name.partition(".")[0] in views[_BLOCKS][lack.number]:
                continue  # here it is a block, such as a gated norm
            is_needed = _is_needed(name, lack, views)
            if is_needed or _stands_alone(lack, labels):
                firm = is_needed or _is_amid_agreement(lack, labels)
                path = name if lack.view in (_OWN_TENSORS, _BLOCKS) else f"{lack.view}.{name}"
                evidence = f"layer {lack.fuller[0]}, which is otherwise like it, has one"
                yield faults.absent(f"{stack.root}.{lack.number}.{path}", evidence, "part of a layer", firm)

    kinds: dict[tuple[str, frozenset[str]], dict[int, Members]] = {}
    for number, layer in layers.items():
        weights = frozenset(name for name in layer.members if not name.endswith(".bias"))
        kinds.setdefault((labels[number], weights), {})[number] = layer.members
    for peers in kinds.values():
        yield from check_shapes(stack.root, peers, "the layers like it", doubtful=(0, max(layers)))


def is_comparable(name: str, holders: Iterable[Members]) -> bool:
    """Whether a tensor should be in all like layers. Producers give a packed module a bias, and a dense one none."""
    if not name.endswith(".bias"):
        return True
    weight = f"{name.removesuffix('.bias')}.weight"
    return len({members[weight].packed for members in holders if weight in members}) <= 1


def check_shapes(
    root: str, peers: Mapping[int, Members], others: str, doubtful: Collection[int] = ()
) -> Iterator[Fault]:
    """Report a tensor whose shape differs from the one on which all its peers agree."""
    for name in next(iter(peers.values())):
        held = {number: members[name] for number, members in peers.items() if name in members and members[name].shape}
        tally = Counter(stored.sizes for stored in held.values()).most_common()
        if len(tally) != 2:
            continue
        (usual_sizes, agreeing), (_, differing) = tally
        if differing > 1 or agreeing < _ENOUGH_TO_AGREE:
            continue
        usual = next(stored for stored in held.values() if stored.sizes == usual_sizes)
        for number, stored in held.items():
            if stored.sizes != usual_sizes:
                firm = number not in doubtful
                yield faults.misshapen(f"{root}.{number}.{name}", stored.shape or (), usual.shape or (), others, firm)


def _views(layers: Mapping[int, StoredLayer]) -> dict[str, dict[int, frozenset[str]]]:
    """For each block, and each view of the whole, the names that each layer has in it."""
    everyones = [layer.members for layer in layers.values()]
    comparable = {name for name in set().union(*everyones) if is_comparable(name, everyones)}
    views: dict[str, dict[int, frozenset[str]]] = {}
    for number, layer in layers.items():
        names = [name for name in layer.members if name in comparable]
        by_view: dict[str, set[str]] = {_OWN_TENSORS: set(), _BLOCKS: set()}
        for name in [*names, *layer.experts]:
            block, _, inner = name.partition(".")
            if inner in ("", "weight", "bias"):
                by_view[_OWN_TENSORS].add(name)
            else:
                by_view[_BLOCKS].add(block)
                by_view.setdefault(block, set()).add(inner)
        for view, held in by_view.items():
            views.setdefault(view, {})[number] = frozenset(held)
    return views


def _lacks(views: Mapping[str, Mapping[int, frozenset[str]]]) -> Iterator[_Lack]:
    """Each case of a layer that has only some of what others have, beside the commonest of those."""
    for view, names_by_layer in views.items():
        holders: dict[frozenset[str], list[int]] = {}
        for number, names in names_by_layer.items():
            holders.setdefault(names, []).append(number)
        for names, numbers in holders.items():
            supersets = [other for other in holders if names < other]
            if supersets:
                nearest = min(supersets, key=lambda other: (len(other), -len(holders[other])))
                yield from (_Lack(number, view, nearest - names, holders[nearest], numbers) for number in numbers)


def _first_layer_may_lack(name: str, embedding_is_normed: bool) -> bool:
    """Later layers may have tensors that mix in an earlier layer's state, which the first has no use for."""
    if _NORM.search(name):
        return embedding_is_normed and not _USUAL_NORMS.fullmatch(name)
    is_common = "proj" in name or name in _USUAL_BLOCKS or name.endswith(".bias")
    return not is_common and not _NEEDED_BY_ITS_BLOCK.fullmatch(name)


def _is_needed(name: str, lack: _Lack, views: Mapping[str, Mapping[int, frozenset[str]]]) -> bool:
    """Whether the tensor's own name shows that the layer cannot do without it."""
    if lack.view == _BLOCKS:
        # A block that is absent by design takes its norm with it.
        own = views[_OWN_TENSORS]
        has_every_norm = own[lack.number] == own[lack.fuller[0]] and len(own[lack.number]) > 1
        return has_every_norm and name in _USUAL_BLOCKS
    modules = {each.removesuffix(".bias").removesuffix(".weight") for each in lack.names}
    if len(modules) > 1:
        return False
    if lack.view == _OWN_TENSORS and _USUAL_NORMS.fullmatch(name):
        blocks = views[_BLOCKS]
        # EAGLE's first layer has no norm of its inputs.
        may_be_skipped = lack.number == 0 and name.startswith("input_layernorm")
        return len(blocks[lack.number]) >= len(blocks[lack.fuller[0]]) and not may_be_skipped
    # Values may be the keys, but keys are never the values.
    return name == "k_proj.weight" or bool(_NEEDED_BY_ITS_BLOCK.fullmatch(name))


def _fuller_peers(lack: _Lack, labels: Mapping[int, str]) -> list[int]:
    return [number for number in lack.fuller if labels[number] == labels[lack.number]]


def _stands_alone(lack: _Lack, labels: Mapping[int, str]) -> bool:
    """Whether no other layer lacks the same, and the config gives no reason why this one should."""
    return len(lack.alike) == 1 and bool(_fuller_peers(lack, labels))


def _is_amid_agreement(lack: _Lack, labels: Mapping[int, str]) -> bool:
    """Whether several layers agree against it, and it is at neither end, where designs make their exceptions."""
    is_at_an_end = lack.number in (min(labels), max(labels))
    return len(_fuller_peers(lack, labels)) >= _ENOUGH_TO_AGREE and not is_at_an_end
