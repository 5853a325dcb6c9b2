"""SGLang, read in its own source. It has Marlin on CUDA, Triton kernels on ROCm, and few fallbacks."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.config_types import check_config_types
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown, wrong
from gptqkit.validators.engines.profile import KEPT_DENSE, Profile
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_TOO_OLD,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.sglang import checks, families, start
from gptqkit.validators.engines.sglang.features import features_of
from gptqkit.validators.engines.sglang.layer import SglangLayer
from gptqkit.validators.engines.sglang.names import Names
from gptqkit.validators.engines.summary import LikeModules, ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.tokenizer_class import check_tokenizer_class
from gptqkit.validators.pasting import quoted

_NAMES_NOT_READ = "the config's effect depends on SGLang's own name for the module, which gptqkit does not know"


class Sglang(Profile):
    """SGLang's server, without speculative decoding."""

    name = "sglang"
    title = "SGLang"
    package = "sglang"
    port = 30000
    has_slow_fallback = True

    def __init__(self, summary: ModelSummary, target: Target, layout: Layout | None = None) -> None:
        super().__init__(summary, target, layout)
        self.features = features_of(self.release.version)
        # A plan writes its layout's own label.
        self._is_auto_round = not self.is_plan and self.model.quantization.method == "auto-round"
        self._names = Names(self, self.features, self._is_auto_round)

    # Traits

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        return (GPTQ, AWQ, COMPRESSED_TENSORS, GPTQ_V2)

    @property
    def knows_rope_parameters(self) -> bool:
        return self.features.rope_parameters

    @property
    def transformers_versions(self) -> SpecifierSet:
        return SpecifierSet(self.release.get("requires", "transformers"))

    @property
    def has_own_config(self) -> bool:
        return self.release.has("own configs", self.model.model_type)

    @property
    def float_type(self) -> DType:
        layers = [self._layer(linear.name, linear.spec) for linear in self.summary.samples]
        return FLOAT16 if any(layer.needs_float16 for layer in layers) else self.model.dtype

    def makes(self, fusion: roles.Fusion) -> bool:
        return True

    def objection_to_packing(self, name: str) -> Objection | None:
        if self._names.is_always_dense(name):
            return KEPT_DENSE
        return families.objection_to_packing(self, self.features, name)

    # The whole model

    def cannot_open(self) -> Objection | None:
        if self.layout.method is QuantMethod.MARLIN and self.release.has("methods", "marlin"):
            return unknown("SGLang's loader for Marlin's `B` and `s` was not checked", "quantization/__init__.py")
        if self.layout not in (*self.output_layouts, DENSE):
            return self.unknown_layout()
        architecture = start.objection_to_architecture(self)
        if architecture and architecture.stops_serving:
            return architecture
        return start.objection_to_label(self)

    def check_model(self) -> Iterator[Objection]:
        yield from start.check_release(self)
        if doubt := start.objection_to_architecture(self):
            yield doubt
        if self.features.borrows_vllm and self.model.linears:
            yield caution(ENGINE_TOO_OLD, "packed layers need vLLM installed too", "quantization/__init__.py")
        yield from check_config_types(self.model, self.transformers_versions, own_config=self.has_own_config)
        yield from check_tokenizer_class(self.model, self.transformers_versions)
        yield from self.check_heads()
        yield from self.check_common()
        yield from families.check_experts(self)
        yield from self._check_expert_parallelism()
        yield from self._check_dense_modules()
        for name in self.disagreeing_orders():
            reason = "SGLang keeps one g_idx for modules that are joined into one layer, but theirs differ"
            yield wrong(ACT_ORDER_UNSUPPORTED, reason, "gptq_marlin.py", name)

    def _check_expert_parallelism(self) -> Iterator[Objection]:
        if not self._spreads_experts:
            return
        experts = {expert.number for name in self.model.linears if (expert := roles.expert_of(name))}
        if len(experts) % self.target.tp:
            reason = f"{len(experts)} experts do not divide among {self.target.tp} ranks"
            yield refused(TP_MISALIGNED, reason, "fused_moe_triton/layer.py")
        if not self.features.ep_size_flag:
            yield unknown("SGLang's expert parallelism was not checked in this release", "ep_moe/layer.py")

    @property
    def _spreads_experts(self) -> bool:
        return self.target.expert_parallel and self.target.tp > 1 and self.summary.has_experts

    def _check_dense_modules(self) -> Iterator[Objection]:
        """Find the dense modules that it would build packed."""
        if not self.model.linears:
            return
        names = self._names
        finds_them = self.layout.is_gptq and self.features.finds_dense_modules and not self._is_auto_round
        for name in self.summary.dense_modules:
            is_expert = roles.expert_of(name) is not None
            if (finds_them and not is_expert) or names.is_draft(name) or names.is_always_dense(name):
                continue
            schemes = names.schemes(name)
            if all(scheme is None for scheme in schemes):
                continue
            if is_expert and self.layout.is_gptq and not self._is_auto_round:
                reason = "SGLang expects all GPTQ experts to be packed, whatever `dynamic` says, but some are dense"
                yield refused(ENGINE_CANNOT_LOAD, reason, "gptq/gptq.py", name)
            elif None in schemes:
                yield unknown(_NAMES_NOT_READ, "model code", name)
            elif names.is_known_to_follow_config(name):
                reason = "the config does not exclude a dense module by SGLang's name, so SGLang expects packed tensors"
                yield refused(ENGINE_CANNOT_LOAD, reason, "model code", name)
            else:
                reason = "the config does not exclude a dense module, and gptqkit does not know whether SGLang minds"
                yield unknown(reason, "model code", name)

    # Modules

    def declared(self, modules: LikeModules) -> Scheme | None:
        return self._names.schemes(modules.first.name)[0]

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        name = modules.first.name
        spec = modules.first.spec
        if self._names.is_draft(name):
            return
        first, *others = self._names.schemes(name)
        if objection := self.objection_to_packing(name):
            yield objection
        elif any(other != first for other in others):
            yield unknown(_NAMES_NOT_READ, "model code")
            yield from self.check_layer(name, spec)
        elif self._ignores_rule(name, spec):
            reason = "SGLang builds all experts with the top-level bits and group size, whatever `dynamic` says"
            yield refused(SCHEME_UNSUPPORTED, reason, "gptq/gptq.py")
        else:
            yield from super().check_modules(modules)

    def _ignores_rule(self, name: str, spec: Spec) -> bool:
        """Whether these are experts that only a `dynamic` rule describes truly."""
        base = self.model.quantization.base
        if not roles.expert_of(name) or not self.layout.is_gptq or self._is_auto_round:
            return False
        return (base.bits, base.group_size) != (spec.bits, spec.group_size)

    def _layer(self, name: str, spec: Spec) -> SglangLayer:
        return SglangLayer(self, self.features, name, spec, self._is_auto_round)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return self._layer(name, spec).kernel

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        return checks.check_layer(self._layer(name, spec))

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return not spec.symmetric or self.kernel(name, spec) in (Kernel.EXLLAMA, Kernel.TRITON_GPTQ)

    def command(self, path: str) -> str:
        command = f"python -m sglang.launch_server --model-path {quoted(path)}{self.tp_flag('--tp-size')}"
        if self._spreads_experts:
            command += self.tp_flag("--ep-size") if self.features.ep_size_flag else " --enable-ep-moe"
        if self.model.dtype == BFLOAT16 and self.float_type == FLOAT16:
            command += " --dtype float16"
        if start.needs_remote_code(self):
            command += " --trust-remote-code"
        return command
