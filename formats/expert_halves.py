"""What `gate_proj` and `up_proj` hold, in an expert that was cut from a stack whose gate and up outputs alternate.

AutoRound and llm-compressor sort the outputs into gate and up. GPTQModel cuts the stack's outputs in half, and joins
the halves again as it runs: each of its two modules holds both gate and up outputs, for half of the hidden channels.
"""

from dataclasses import replace

from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.architectures.family import Stacking
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.model import Model
from gptqkit.formats.receipt import read_receipt


def has_expert_halves(model: Model) -> bool:
    """Whether the model's experts, if they are apart, are halves of an interleaved stack."""
    stacking = model.config.decoder_family.naming.stacking
    if stacking is None or not stacking.interleaved:
        return False
    producer = model.quantization.producer.name
    if producer in ("gptqmodel", "auto-round"):
        return producer == "gptqmodel"
    # Not every layout names the producer, so each receipt hands the answer on.
    receipt = read_receipt(model.folder) or {}
    source = as_object(receipt.get("source"))
    if "expert_halves" in source:
        return source["expert_halves"] is True
    # An older receipt tells GPTQModel by how the source stored its zero points.
    return receipt.get("zero_rule") == "carry" or source.get("layout") == "gptq-v2"


def stacking_of(model: Model) -> Stacking | None:
    """How this model's experts go into its family's stacks, if the family has any."""
    stacking = model.config.decoder_family.naming.stacking
    if stacking and has_expert_halves(model):
        return replace(stacking, interleaved=False)
    return stacking


def without_halved_mlps(blueprint: Blueprint | None, model: Model) -> Blueprint | None:
    """The blueprint without the experts that are halves, whose outputs cannot be reordered or padded by channel."""
    if blueprint is None or not has_expert_halves(model):
        return blueprint
    return replace(blueprint, mlps=[mlp for mlp in blueprint.mlps if ".experts." not in mlp.down])
