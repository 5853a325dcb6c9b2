"""Run the checks of structure on every stack of layers that the blueprint, if there is one, does not describe."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gptqkit.formats import limits
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.faults import Fault
from gptqkit.formats.loader_tensors import is_harmless
from gptqkit.formats.model import Model
from gptqkit.validators.rules import parts
from gptqkit.validators.rules.inventory import listing_file
from gptqkit.validators.rules.structure import blocks, depths, experts, likeness, widths
from gptqkit.validators.rules.structure.declared import Declared
from gptqkit.validators.rules.structure.faults import absent
from gptqkit.validators.rules.structure.stacks import Domain, Stack, Stored, decoder_among, domain_of, stacks_among
from gptqkit.validators.rules.subject import Subject

_EMBEDDING_NORM = re.compile(r"embed\w*[._](layer_?)?norm")


def check_structure(subject: Subject) -> Iterator[Fault]:
    """Check the layers against the config and each other. A file that was not read could hold any of them."""
    if not subject.checks_architecture or not subject.model.complete:
        return
    model = subject.standard.model
    blueprint = subject.standard.blueprint
    if blueprint is None:
        faults = faults_of_whole(_stored_tensors(model), model.config)
    else:
        faults = faults_beside(_stored_tensors(model, _described(blueprint)), model.config, blueprint)
    reported = set()
    for fault in faults:
        if fault.tensor is None or fault.tensor not in reported:
            reported.add(fault.tensor)
            yield replace(fault, file=fault.file or listing_file(model))


def _described(blueprint: Blueprint) -> tuple[str, ...]:
    """How the names in the blueprint's own stacks begin."""
    return tuple(f"{root}." for root in blueprint.stacks)


def _stored_tensors(model: Model, described: tuple[str, ...] = ()) -> dict[str, Stored]:
    """Each tensor's shape, with a packed module as its `weight`. Those packed in `described` stacks are left out."""
    tensors = {}
    for name, tensor in model.tensors.items():
        # AWQ's activation scales are only in the layers that it packed.
        if not is_harmless(name) and not name.endswith(".scales"):
            tensors[name] = Stored(tensor.shape)
    for name, linear in model.linears.items():
        if not name.startswith(described):
            tensors[f"{name}.weight"] = Stored((linear.spec.outputs, linear.spec.inputs), packed=True)
    for name in model.unreadable:
        tensors[f"{name}.weight"] = Stored(None, packed=True)
    return tensors


def faults_of_whole(tensors: Mapping[str, Stored], config: ModelConfig) -> Iterator[Fault]:
    """The faults of a model of which nothing is known but its config."""
    declared = Declared(config)
    stacks = stacks_among(tensors)
    decoder = decoder_among(stacks)
    others = [stack for stack in stacks if stack is not decoder]
    if decoder is not None:
        embedding_is_normed = any(map(_EMBEDDING_NORM.search, tensors))
        yield from _check_decoder(decoder, declared, embedding_is_normed)
        yield from _check_presence(tensors, decoder, others, declared)
    elif declared.decoder_depths and not any(re.search("[0-9]", name) for name in tensors):
        depth = declared.decoder_depths[0]
        yield absent("layers", f"`{depth.key}` counts {depth.value}", cause="every layer")
    yield from _check_others(others, declared)


def faults_beside(tensors: Mapping[str, Stored], config: ModelConfig, blueprint: Blueprint) -> Iterator[Fault]:
    """The faults of the stacks that a blueprint leaves out."""
    described = _described(blueprint)
    stacks = stacks_among({name: stored for name, stored in tensors.items() if not name.startswith(described)})
    known = [*blueprint.tensors, *blueprint.projections]
    undescribed = [stack for stack in stacks if not any(name.startswith(f"{stack.root}.") for name in known)]
    # The blueprint has the decoder, so a stack like one is no encoder: it is the decoder under a wrong name.
    beside = [stack for stack in undescribed if stack.domain is not Domain.TEXT]
    if beside:
        yield from _check_others(beside, Declared(config))


def _check_decoder(stack: Stack, declared: Declared, embedding_is_normed: bool) -> Iterator[Fault]:
    depth = depths.decoder_depth(stack, declared)
    yield from depths.check_decoder(stack, depth, declared)
    yield from experts.check_experts(stack, declared.expert_counts)
    if declared.hidden:
        yield from widths.check_hidden_size(stack, declared.hidden)
    yield from widths.check_mlps(stack)
    yield from blocks.check_blocks(stack)
    own_layers = min(depth.value if depth else stack.length, limits.LAYERS)
    labels = dict(enumerate(declared.layer_labels(own_layers)))
    yield from likeness.check_layers(stack, labels, embedding_is_normed)


def _check_others(stacks: list[Stack], declared: Declared) -> Iterator[Fault]:
    """Check towers, encoders and draft layers."""
    yield from depths.check_towers(stacks, declared)
    for stack in stacks:
        yield from depths.check_numbering(stack)
        yield from experts.check_experts(stack, declared.expert_counts if stack.domain is Domain.DRAFT else [])
        yield from widths.check_mlps(stack)
        yield from blocks.check_blocks(stack)
        yield from likeness.check_layers(stack, dict.fromkeys(stack.layers, ""))


def _check_presence(
    tensors: Mapping[str, Stored], decoder: Stack, others: list[Stack], declared: Declared
) -> Iterator[Fault]:
    """Report the draft layers or a tower that the config declares, if nothing that is stored could be them."""
    outside = {domain_of(name) for name in tensors if not name.startswith(f"{decoder.root}.")}
    depth = depths.decoder_depth(decoder, declared)
    ends_with_its_own = depth is not None and decoder.length <= depth.value
    may_lie_apart = Domain.DRAFT in outside or any(stack.domain is Domain.TEXT for stack in others)
    if declared.drafts and ends_with_its_own and not may_lie_apart:
        yield parts.absent_part(Domain.DRAFT.value)
    declares_vision = any(domain_of(count.key) is Domain.VISION for count in declared.other_depths)
    if declares_vision and not others and Domain.VISION not in outside:
        yield parts.absent_part(Domain.VISION.value)


CHECKS = (check_structure,)
