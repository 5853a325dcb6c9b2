"""vLLM's choice of a mixed-precision kernel: the first that accepts the layer. Read in 0.29 and 0.35."""

from typing import NamedTuple

from gptqkit.formats.layer import Spec
from gptqkit.validators.engines.target import Gpu

MARLIN_GROUP_SIZES = (-1, 32, 64, 128)


class Shard(NamedTuple):
    """A fused layer on one rank."""

    spec: Spec
    inputs: int
    outputs: int
    float16: bool


def choose_kernel(shard: Shard, gpu: Gpu, pads_tiles: bool) -> str | None:
    spec, inputs, outputs, float16 = shard
    size, per_word = spec.group_size, 32 // spec.bits
    whole_groups = size == -1 or inputs % size == 0
    order_is_cut = spec.act_order and inputs != spec.inputs
    usual_type = spec.symmetric or spec.bits == 4
    tiles = pads_tiles and not spec.act_order or (inputs % 128 == 0 and outputs % 64 == 0)
    accepts = {
        "Machete": gpu.capability == 90
        and size in (-1, 64, 128)
        and inputs % 64 == outputs % 128 == 0
        and not order_is_cut,
        "Marlin": gpu.capability >= 75
        and usual_type
        and size in MARLIN_GROUP_SIZES
        and (whole_groups or size >= spec.inputs)
        and tiles,
        "RDNA3W4A16": gpu.name == "gfx1100"
        and (spec.bits, spec.symmetric) == (4, True)
        and size > 0
        and spec.inputs % size == outputs % 8 == 0
        and not order_is_cut,
        "RDNAHybridW4A16": gpu.name[:5] in ("gfx11", "gfx12")
        and gpu.name != "gfx1250"
        and spec.bits == 4
        and size in (32, 64, 128)
        and whole_groups
        and not spec.act_order,
        "Exllama": float16
        and spec.symmetric
        and size > 0
        and spec.inputs % size == outputs % per_word == 0
        and not order_is_cut,
        "TritonW4A16": usual_type
        and (gpu.rocm or (spec.bits == 4 and size != 16))
        and size in (-1, 16, 32, 64, 128, 256, spec.inputs)
        and whole_groups
        and outputs % per_word == 0
        and not spec.act_order,
    }
    cuda = ("Machete", "Marlin", "Exllama", "TritonW4A16")
    rocm = ("RDNA3W4A16", "RDNAHybridW4A16", "TritonW4A16", "Exllama")
    return next((kernel for kernel in (rocm if gpu.rocm else cuda) if accepts[kernel]), None)
