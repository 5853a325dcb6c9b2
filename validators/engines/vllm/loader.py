"""How vLLM reads a checkpoint's config and builds its model."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.architectures import roles
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.objections import Objection, refused, wrong
from gptqkit.validators.engines.profile import Profile
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED, ENGINE_CANNOT_LOAD, ENGINE_DEFECT
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.engines.vllm import checks, misreads, ranks
from gptqkit.validators.engines.vllm.built_model import BuiltModel, has_label
from gptqkit.validators.engines.vllm.features import Features
from gptqkit.validators.engines.vllm.layer import VllmLayer
from gptqkit.validators.engines.vllm.odd_names import check_tower_nesting
from gptqkit.validators.engines.vllm.packable import Packable

_REQUIRED_KEYS = {"bits": int, "group_size": int, "desc_act": bool, "sym": bool, "quant_method": str}


class VllmLoader(Profile):
    """The part of vLLM's profile that concerns the label, the modules and the layers."""

    has_slow_fallback = True

    @property
    @abstractmethod
    def features(self) -> Features:
        """What the target's release does."""

    @abstractmethod
    def cannot_open_original_marlin(self) -> Objection | None:
        """Why it would not open Marlin's `B` and `s`."""

    # Traits

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        return (GPTQ, AWQ, COMPRESSED_TENSORS, GPTQ_V2)

    @property
    def uniform(self) -> bool:
        return super().uniform or (self.layout.is_gptq and not self.features.dynamic_rules)

    @property
    def knows_rope_parameters(self) -> bool:
        return self.features.rope_parameters

    @property
    def knows_gptqmodel_names(self) -> bool:
        if self._expects_gate_up_apart:
            return True
        return self.features.phimoe_on_transformers and self.model.model_type == "phimoe"

    @property
    def _expects_gate_up_apart(self) -> bool:
        return self.features.glm4_on_llama and roles.vllm_expects_gate_up_apart(self.model.decoder_type)

    def makes(self, fusion: roles.Fusion) -> bool:
        if fusion is roles.Fusion.LATENT_ATTENTION:
            return self.features.fuses_latent_attention
        return True

    def splits_outputs(self, module: str) -> bool:
        if roles.is_head_gate(module) and self.joins(module) and self._replicates_head_gates:
            return False
        return super().splits_outputs(module)

    @property
    def _replicates_head_gates(self) -> bool:
        is_for_marlin = not self.target.gpu.rocm and (self.layout.is_gptq or self.layout is AWQ)
        return self.features.replicates_head_gates and is_for_marlin

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        # A plan stores even the routers dense that the release could build packed: few kernels take one so narrow.
        # So it does the embedding, which only some models' code builds from the label.
        return super().must_be_dense(name, spec) or is_embedding(name) or self._has_no_packed_form(name)

    def _has_no_packed_form(self, name: str) -> bool:
        return self._packable.takes_label(name) is False

    @cached_property
    def _packable(self) -> Packable:
        return Packable(self.model, self.target, self.layout.method)

    # The config

    def cannot_open(self) -> Objection | None:
        if self.layout.method is QuantMethod.MARLIN:
            return self.cannot_open_original_marlin()
        if self.layout not in (*self.output_layouts, DENSE):
            return self.unknown_layout()
        if absent := self._absent_keys():
            reason = f"the config lacks {', '.join(f'`{key}`' for key in absent)} in the JSON type that vLLM needs"
            return refused(ENGINE_CANNOT_LOAD, reason, "auto_gptq.py")
        return self.lacks_quantization_config()

    def _absent_keys(self) -> list[str]:
        """The GPTQ settings that config.json leaves out, or gives in another type."""
        written = self.summary.written_settings
        if not self.layout.is_gptq or not written or self.model.quantization.method == "auto-round":
            return []
        required = dict(_REQUIRED_KEYS)
        if self.features.gptq_method:
            del required["sym"]
        return [key for key, json_type in required.items() if not isinstance(written.get(key), json_type)]

    @property
    def built(self) -> BuiltModel:
        """The layers that the release builds from the checkpoint's label."""
        key = (BuiltModel, self.target.engine, self.target.version)
        return self.summary.remembered(key, lambda: BuiltModel(self.summary, self.target, self.joins))

    def declared(self, modules: LikeModules) -> Scheme | None:
        if not has_label(self.model):
            return Scheme()
        first = modules.first
        scheme = self.built.scheme(first.name)
        # Outside Marlin, a GPTQ rule can exclude a block of experts but cannot change its settings.
        is_ruled_expert = scheme and self.model.quantization.method == "gptq" and roles.expert_of(first.name)
        if is_ruled_expert and self.kernel(first.name, first.spec) is not Kernel.MARLIN_MOE:
            return self.model.quantization.base
        return scheme

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        """Judge the modules as they are built. Those that the label does not fit are refused with the whole model."""
        name = modules.first.name
        spec = modules.first.spec
        if is_embedding(name) and not self._has_no_packed_form(name):
            return  # it is looked up, so no kernel has to take it
        is_packable_router = roles.is_router(name) and not self._has_no_packed_form(name)
        if is_packable_router:
            yield from self.check_layer(name, spec)
        elif self.must_be_dense(name, spec) or self.declared(modules) is not None:
            yield from super().check_modules(modules)

    def as_declared(self, spec: Spec, scheme: Scheme) -> Spec:
        believed = super().as_declared(spec, scheme)
        base = self.model.quantization.base
        # The top-level flag is refused before any rule is looked at.
        if self.layout.is_gptq and not self.features.act_order and base.desc_act and base.group_size != -1:
            return believed._replace(act_order=True)
        return believed

    # The whole model

    def check_model(self) -> Iterator[Objection]:
        yield from self.check_heads()
        yield from self.check_common()
        yield from self._check_spare_biases()
        yield from check_tower_nesting(self.model)
        if has_label(self.model):
            yield from self.built.objections
        if self.layout.is_gptq:
            yield from self._check_fused_orders()
        yield from self._check_stacked_experts()
        for name in self.biased_triton_experts():
            yield wrong(ENGINE_DEFECT, "vLLM's Triton expert kernel drops the experts' biases", "moe_wna16.py", name)

    def check_common(self) -> Iterator[Objection]:
        yield from super().check_common()
        yield from ranks.check_ranks(self)
        yield from misreads.check_misreads(self)

    def objection_to_packing(self, name: str) -> Objection | None:
        return misreads.objection_to_packing(self, name)

    def biased_triton_experts(self) -> Iterator[str]:
        """The experts that have a bias, and would run on the Triton kernel, which adds none."""
        if not self.summary.has_experts:
            return
        for name in self.summary.nonzero_biases():
            if roles.expert_of(name) and self.kernel(name, self.model.linears[name].spec) is Kernel.TRITON_MOE:
                yield name

    def _check_spare_biases(self) -> Iterator[Objection]:
        if self.features.skips_spare_biases:
            return
        for name in self.summary.zero_biases(in_architecture=False):
            reason = "vLLM fails with a KeyError on a stored bias that the architecture does not have"
            yield refused(ENGINE_CANNOT_LOAD, reason, "issue 3980", name)

    def _check_fused_orders(self) -> Iterator[Objection]:
        if not self.features.act_order:
            return
        for name in self.disagreeing_orders():
            reason = "vLLM keeps one g_idx for modules that are joined into one layer, but theirs differ"
            yield wrong(ACT_ORDER_UNSUPPORTED, reason, "gptq.py", name)

    def _check_stacked_experts(self) -> Iterator[Objection]:
        for linear in self.summary.samples:
            if roles.is_unstacked_expert(self.model.decoder_type, linear.name):
                reason = "vLLM expects GPT-OSS's experts stacked, and leaves separate ones uninitialised"
                yield wrong(ENGINE_DEFECT, reason, "gpt_oss.py", linear.name)

    # Layers

    def layer(self, name: str, spec: Spec) -> VllmLayer:
        return VllmLayer(self, self.features, name, spec)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return self.layer(name, spec).kernel

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        return checks.check_layer(self.layer(name, spec))

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return self.layer(name, spec).goes_to_gptq_method or not spec.symmetric
