"""Count each stack's layers against the config, and find the gaps in its numbering."""

from collections.abc import Iterator

from gptqkit.formats import limits
from gptqkit.formats.faults import Fault
from gptqkit.validators.rules.structure import faults
from gptqkit.validators.rules.structure.declared import Count, Declared
from gptqkit.validators.rules.structure.stacks import Domain, Stack, StoredLayer, domain_of

# The modules that join a draft layer to the decoder.
_DRAFT_MODULES = ("eh_proj.", "enorm.", "hnorm.")


def _is_draft(layer: StoredLayer) -> bool:
    return any(name.startswith(_DRAFT_MODULES) for name in layer.members)


def decoder_depth(stack: Stack, declared: Declared) -> Count | None:
    """The setting that counts the decoder's stored layers, if there is one."""
    depths = declared.decoder_depths
    # Configs converted from Megatron count attention and MLP apart in one setting, and together in another.
    agreeing = [count for count in depths if count.value == stack.length]
    if agreeing and not any("decoder" in count.key.rpartition(".")[2] for count in depths):
        return agreeing[0]
    if not depths or (declared.reuses_layers and depths[0].value > stack.length):
        return None
    return depths[0]


def check_decoder(stack: Stack, depth: Count | None, declared: Declared) -> Iterator[Fault]:
    """The decoder must have each layer that the config counts, and beyond them only draft layers."""
    if depth is None:
        yield from check_numbering(stack)
        return
    for number in range(min(depth.value, limits.LAYERS)):
        if number not in stack.layers and not declared.layer_is_empty(number):
            yield _absent_layer(stack, number, depth)
    drafts = declared.drafts.value if declared.drafts else 0
    beyond = [number for number in stack.layers if number >= depth.value + drafts]
    surplus = [number for number in beyond if not _is_draft(stack.layers[number])]
    if surplus:
        yield faults.miscounted(f"{stack.root}.{min(surplus)}", depth, max(surplus) + 1 - drafts)


def check_numbering(stack: Stack) -> Iterator[Fault]:
    """A stack's numbers must have no gap. Draft layers may carry on from the decoder's."""
    first = min(stack.layers) if stack.domain is Domain.DRAFT else 0
    for number in range(first, min(stack.length, limits.LAYERS)):
        if number not in stack.layers:
            yield faults.absent(f"{stack.root}.{number}", "later layers are stored", cause="gap in the layers")


def check_towers(stacks: list[Stack], declared: Declared) -> Iterator[Fault]:
    """Compare the depths of towers and encoders with the config, where it is clear which setting counts which."""
    depths = declared.other_depths
    for domain in (Domain.VISION, Domain.AUDIO, Domain.TEXT):
        own_stacks = [stack for stack in stacks if stack.domain is domain]
        own_depths = [count for count in depths if domain_of(count.key) is domain]
        uncounted = list(own_stacks)
        unmet = []
        for count in own_depths:
            if met := next((stack for stack in uncounted if stack.length == count.value), None):
                uncounted.remove(met)
            elif not any(stack.length == count.value for stack in stacks if stack.domain is not domain):
                unmet.append(count)
        # One tower's depth may be stated twice.
        if len(own_depths) > len(own_stacks):
            continue
        if uncounted and len(unmet) == 1:
            stack = max(uncounted, key=lambda stack: stack.weights * stack.length)
            yield from _check_tower(stack, unmet[0], firm=not declared.may_cut_towers)


def _check_tower(stack: Stack, depth: Count, firm: bool) -> Iterator[Fault]:
    if stack.length > depth.value:
        yield faults.miscounted(f"{stack.root}.{depth.value}", depth, stack.length, firm=False)
    for number in range(stack.length, min(depth.value, limits.LAYERS)):
        yield _absent_layer(stack, number, depth, firm)


def _absent_layer(stack: Stack, number: int, depth: Count, firm: bool = True) -> Fault:
    evidence = f"`{depth.key}` counts {depth.value} layers"
    return faults.absent(f"{stack.root}.{number}", evidence, cause="a whole layer", firm=firm)
