"""SGLang, read in 1.0.1. Its GPTQ code descends from vLLM's: Marlin on CUDA, and a Triton kernel on ROCm."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.reasons import SpecCheck, joined
from gptqkit.formats.layer import Spec
from gptqkit.validators.engines.profile import Objection, quoted, refused, wrong
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, SCHEME_UNSUPPORTED
from gptqkit.validators.engines.vllm import Vllm
from gptqkit.validators.engines.vllm_kernels import choose_kernel


class Sglang(Vllm):
    package = "sglang"
    with_plugin = None
    oldest = (1, 0)
    newest = (1, 0, 1)

    has_gptq_method = True
    has_act_order = True
    has_dynamic = True
    finds_dense_modules = True
    pads_tiles = False
    has_wna16_experts = True
    has_zero_points = True
    marlin_capability = 80
    knows_rope_parameters = True

    def _check_original_marlin(self) -> Objection | None:
        return self.unknown_layout()

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return not spec.symmetric

    def kernel(self, name: str, spec: Spec) -> str | None:
        if self._takes_exllama(name, spec):
            return "Triton"
        if roles.expert_of(name) or self.layout == "awq":
            return super().kernel(name, spec)
        # It has Marlin alone, which is what vLLM tries first on sm80.
        gpu = self.target.gpu._replace(name="sm80")
        fits = self._marlin_config(spec) and choose_kernel(self._shard(name, spec), gpu, self.pads_tiles) == "Marlin"
        return "Marlin" if fits else None

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if not self._takes_exllama(name, spec):
            yield from super().check_layer(name, spec)
        elif roles.expert_of(name) or not self.target.gpu.rocm:
            reasons = SpecCheck(spec).bits(4, 8).symmetric().group_size(-1, 32, 64, 128).reasons
            cause = joined(reasons) or f"Marlin does not run on {self.target.gpu.name}"
            yield refused(SCHEME_UNSUPPORTED, f"it has only Marlin for this layer, and {cause}", "gptq_linear.py")
        else:
            yield from self._check_triton(name, spec)

    def _check_triton(self, name: str, spec: Spec) -> Iterator[Objection]:
        source = "gptq_triton_kernels.py"
        yield from self.check_words(spec)
        if spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "it has no act-order (`desc_act`) on ROCm", source)
        for reason in SpecCheck(spec).bits(4).group_size(-1, 32, 64, 128, 256).reasons:
            yield refused(SCHEME_UNSUPPORTED, f"its ROCm kernel does not take this layer: {reason}", source)
        if self.cuts_group(name, spec) or spec.short_last_group:
            yield refused(*self.cut_group(name, spec), "gptq_linear.py")
        if self.layout == "gptq" and (spec.zero_at_floor or spec.zero_past_top) and self.model.zero_rule != "wrap":
            yield wrong(SCHEME_UNSUPPORTED, "it wraps all-ones zero points, which this file's producer did not", source)
        yield from self.check_float16(spec)

    def command(self, path: str) -> str:
        dtype = " --dtype float16" if self.needs_float16() else ""
        return f"python -m sglang.launch_server --model-path {quoted(path)}{self.tp_flag('--tp')}{dtype}"
