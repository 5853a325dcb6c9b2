"""Each of vLLM's kernels takes a usual layer on its own GPU, and names the limit that another layer breaks."""

import pytest

from gptqkit.formats.dtypes import FLOAT16
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.gpu import Gpu, parse_gpu
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import RankLayer, choose_kernel, refusals
from gptqkit.formats.kernels.reasons import Limit
from gptqkit.formats.layer import Spec

USUAL = Spec(bits=4, inputs=768, outputs=256, group_size=128, scale_dtype=FLOAT16)
HOME = {
    Kernel.MACHETE: Gpu("sm90"),
    Kernel.MARLIN: Gpu("sm80"),
    Kernel.EXLLAMA: Gpu("sm70"),
    Kernel.TRITON_W4A16: Gpu("gfx942"),
    Kernel.RDNA3: Gpu("gfx1100"),
    Kernel.RDNA_HYBRID: Gpu("gfx1201"),
}


def on_rank(tp=1, float16=True, pads_tiles=True, **changes):
    """One rank's share of a layer that is split along its inputs."""
    spec = USUAL._replace(**changes)
    return RankLayer(spec, spec.inputs // tp, spec.outputs, float16, pads_tiles)


@pytest.mark.parametrize(("kernel", "gpu"), HOME.items())
def test_a_usual_layer_gets_each_gpus_own_kernel(kernel, gpu):
    assert refusals(kernel, on_rank(), gpu) == []
    assert choose_kernel(on_rank(), gpu) is kernel


@pytest.mark.parametrize(
    ("kernel", "layer", "limits"),
    [
        (Kernel.MACHETE, on_rank(group_size=32), [Limit.GROUP_SIZE]),
        (Kernel.MACHETE, on_rank(outputs=192), [Limit.OUTPUTS]),
        (Kernel.MACHETE, on_rank(tp=2, act_order=True), [Limit.ACT_ORDER]),
        (Kernel.MARLIN, on_rank(bits=8, symmetric=False), [Limit.ASYMMETRIC]),
        (Kernel.MARLIN, on_rank(tp=4), [Limit.CUT_BY_RANKS]),
        (Kernel.MARLIN, on_rank(outputs=96), []),
        (Kernel.MARLIN, on_rank(outputs=96, pads_tiles=False), [Limit.OUTPUTS]),
        (Kernel.MARLIN, on_rank(outputs=96, act_order=True), [Limit.OUTPUTS]),
        (Kernel.EXLLAMA, on_rank(float16=False), [Limit.SCALE_DTYPE]),
        (Kernel.EXLLAMA, on_rank(group_size=-1, symmetric=False), [Limit.ASYMMETRIC, Limit.GROUP_SIZE]),
        (Kernel.TRITON_W4A16, on_rank(group_size=96), [Limit.GROUP_SIZE]),
        (Kernel.TRITON_W4A16, on_rank(group_size=768), []),
        (Kernel.RDNA3, on_rank(bits=8, inputs=800), [Limit.BITS, Limit.SHORT_LAST_GROUP]),
        (Kernel.RDNA_HYBRID, on_rank(act_order=True), [Limit.ACT_ORDER]),
    ],
)
def test_a_kernel_gives_every_limit_that_a_layer_breaks(kernel, layer, limits):
    assert [reason.limit for reason in refusals(kernel, layer, HOME[kernel])] == limits


def test_the_choice_falls_to_the_next_kernel_and_then_to_none():
    assert choose_kernel(on_rank(group_size=32), Gpu("sm90")) is Kernel.MARLIN
    assert choose_kernel(on_rank(group_size=96), Gpu("sm90")) is Kernel.EXLLAMA
    assert choose_kernel(on_rank(group_size=96, float16=False), Gpu("sm90")) is None


@pytest.mark.parametrize(
    ("text", "name"),
    [(None, "sm80"), ("SM_86", "sm86"), ("RTX 4090", "sm89"), ("4090", "sm89"), ("7900xtx", "gfx1100")],
)
def test_a_gpu_is_named_by_architecture_or_card(text, name):
    assert parse_gpu(text).name == name


def test_an_unknown_gpu_cannot_run():
    with pytest.raises(CannotRunError):
        parse_gpu("tpu")
