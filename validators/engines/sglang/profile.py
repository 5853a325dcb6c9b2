"""SGLang, read in 1.0.1. Its GPTQ code descends from vLLM's: Marlin on CUDA, and a Triton kernel on ROCm."""

from collections.abc import Iterator

from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES, refusals
from gptqkit.formats.kernels.reasons import Limit, SpecCheck, joined
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.validators.engines.objections import (
    Objection,
    check_words,
    has_all_ones_zeros,
    refused,
    refused_for,
    wrong,
)
from gptqkit.validators.engines.profile import quoted
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.vllm.features import Features
from gptqkit.validators.engines.vllm.loader import VllmLoader

_FEATURES = Features(
    dynamic_rules=True,
    finds_dense_modules=True,
    honours_v2=True,
    rope_parameters=True,
    skips_spare_biases=True,
    compressed_tensors_zeros=True,
    gptq_method=True,
    act_order=True,
    pads_tiles=False,
    triton_experts=True,
    marlin_capability=80,
    hands_hybrid_kernel_zeros=False,
    fuses_latent_attention=True,
    replicates_head_gates=False,
    phimoe_on_transformers=False,
    glm4_on_llama=False,
    reorders_bloom_qkv=False,
    drops_qwen3_output_bias=False,
)


class Sglang(VllmLoader):
    """SGLang, whose `gptq` method has a Triton kernel in place of the exllama one."""

    name = "sglang"
    package = "sglang"

    @property
    def features(self) -> Features:
        return _FEATURES

    def cannot_open_original_marlin(self) -> Objection | None:
        return self.unknown_layout()

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return not spec.symmetric

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        layer = self.layer(name, spec)
        if layer.goes_to_gptq_method:
            return Kernel.TRITON_GPTQ
        if layer.is_expert or self.layout is AWQ:
            return layer.kernel
        # Of the mixed-precision kernels it has Marlin alone.
        if layer.marlin_takes_scheme and not refusals(Kernel.MARLIN, layer.on_rank, self.target.gpu):
            return Kernel.MARLIN
        return None

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        layer = self.layer(name, spec)
        if not layer.goes_to_gptq_method:
            yield from super().check_layer(name, spec)
        elif self.target.gpu.rocm and not layer.is_expert:
            yield from self._check_triton(name, spec)
        else:
            yield self._outside_marlin(spec)

    def _outside_marlin(self, spec: Spec) -> Objection:
        """The refusal of a layer that Marlin declines, where there is nothing to fall back on."""
        reasons = SpecCheck(spec).bits(4, 8).symmetric().group_size(*MARLIN_GROUP_SIZES).reasons
        cause = joined(reasons) or f"Marlin does not run on {self.target.gpu.name}"
        limit = reasons[0].limit if reasons else Limit.OTHER
        reason = f"it has only Marlin for this layer, and {cause}"
        return refused(SCHEME_UNSUPPORTED, reason, "gptq_linear.py", limit=limit)

    def _check_triton(self, name: str, spec: Spec) -> Iterator[Objection]:
        source = "gptq_triton_kernels.py"
        yield from check_words(spec)
        if spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "it has no act-order (`desc_act`) on ROCm", source)
        check = SpecCheck(spec).bits(4).group_size(-1, 32, 64, 128, 256)
        yield from refused_for(check.reasons, "its ROCm kernel does not take this layer", source)
        if partial := self.refuse_partial_group(name, spec, "gptq_linear.py"):
            yield partial
        if self.layout is GPTQ and has_all_ones_zeros(spec) and self.model.zero_rule != "wrap":
            yield wrong(SCHEME_UNSUPPORTED, "it wraps all-ones zero points, which this file's producer did not", source)
        yield from self.check_float16(spec)

    def command(self, path: str) -> str:
        return f"python -m sglang.launch_server --model-path {quoted(path)}{self.tp_flag('--tp')}{self.dtype_flag()}"
