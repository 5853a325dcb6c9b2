"""vLLM with our plugin, whose choices are stated in formats/kernels/plugin.py."""

from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels import plugin, plugin_claims
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import EXLLAMA_CAPABILITY
from gptqkit.formats.kernels.reasons import scheme_in_words
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout, QuantMethod
from gptqkit.formats.layouts.gptq import GPTQ
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.validators.engines.objections import Objection, check_exllama_overflow, has_all_ones_zeros, refused
from gptqkit.validators.engines.profile import KEPT_DENSE
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_TOO_OLD,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules, ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.plugin_layer import plugin_kernel
from gptqkit.validators.engines.vllm.profile import PLUGIN_ENGINE, Vllm
from gptqkit.validators.rules.quantization_keys import QUANTIZATION_KEY_LOST

_SOURCE = "gptqkit's plugin"
_OLDEST = "0.35"


class VllmWithPlugin(Vllm):
    """vLLM with gptqkit installed. A checkpoint that the plugin does not claim is judged as stock vLLM's."""

    name = PLUGIN_ENGINE

    def __init__(self, summary: ModelSummary, target: Target, layout: Layout | None = None) -> None:
        super().__init__(summary, target, layout)
        self._planned = layout is not None

    @cached_property
    def claimed(self) -> bool:
        """Whether the plugin takes the checkpoint, which it does only where stock vLLM cannot."""
        if self.layout.method is QuantMethod.GPTQKIT:
            return True
        if self.layout.method is QuantMethod.MARLIN:
            return self.cannot_open_original_marlin() is not None
        if self.features.act_order or not self.layout.is_gptq:
            return False
        if self._planned:  # its config is not written yet
            return any(linear.spec.act_order for linear in self.summary.samples)
        return plugin_claims.declares_act_order(self.summary.written_settings)

    @property
    def knows_gptqmodel_names(self) -> bool:
        """The plugin undoes GPTQModel's renaming, but does not join a gate and up that it took apart."""
        if self.claimed and not roles.fuses_gate_up(self.model.decoder_type):
            return True
        return super().knows_gptqmodel_names

    def splits_outputs(self, module: str) -> bool:
        # vLLM replicates the head gates only for quantization methods of its own.
        return super().splits_outputs(module) or (self.claimed and roles.is_head_gate(module))

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        if self.claimed and (is_embedding(name) or self._is_reordered_wrongly(name)):
            return True
        return super().must_be_dense(name, spec)

    def _is_reordered_wrongly(self, name: str) -> bool:
        return plugin.must_stay_dense(self.model.model_type, roles.fused_name(name))

    def cannot_open(self) -> Objection | None:
        if not self.claimed:
            return super().cannot_open()
        gpu = self.target.gpu
        if not self.target.since(_OLDEST):
            return refused(ENGINE_TOO_OLD, f"the plugin needs vLLM {_OLDEST} or later", _SOURCE)
        if not gpu.rocm and gpu.capability < EXLLAMA_CAPABILITY:
            return refused(ENGINE_CANNOT_LOAD, f"the plugin has no kernel on {gpu.name}", _SOURCE)
        return self.lacks_quantization_config()

    def objection_to_key(self, key: UnknownKey) -> Objection:
        if not self.claimed:
            return super().objection_to_key(key)
        return refused(QUANTIZATION_KEY_LOST, f"the plugin does not apply the quantization key `{key.name}`", _SOURCE)

    def check_model(self) -> Iterator[Objection]:
        if not self.claimed:
            yield from super().check_model()
            return
        yield from self.check_start()
        yield from self.check_heads()
        yield from self.check_common()
        for linear in self.summary.samples:
            if roles.is_unstacked_expert(self.model.decoder_type, linear.name):
                reason = "vLLM reads GPT-OSS's experts only stacked and dense, but the checkpoint has them packed"
                yield refused(ENGINE_CANNOT_LOAD, reason, _SOURCE, linear.name)
        for name in self.disagreeing_orders():
            reason = "the plugin keeps one input order for modules that vLLM joins, but their g_idx differ"
            yield refused(ACT_ORDER_UNSUPPORTED, reason, _SOURCE, name)
        for name in self.biased_triton_experts():
            yield refused(ENGINE_DEFECT, "the Triton expert kernel would drop the experts' biases", _SOURCE, name)

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        """Judge stored modules by their tensors, as the plugin does."""
        linear = modules.first
        if not self.claimed:
            yield from super().check_modules(modules)
        elif self._is_reordered_wrongly(linear.name):
            yield refused(ENGINE_CANNOT_LOAD, "vLLM reorders the module's outputs wrongly if packed", "model code")
        elif self.must_be_dense(linear.name, linear.spec):
            yield KEPT_DENSE
        else:
            yield from self._check_declared(modules)
            yield from self.check_layer(linear.name, linear.spec)

    def _check_declared(self, modules: LikeModules) -> Iterator[Objection]:
        """Judge the little that the plugin takes from a GPTQ config."""
        scheme = modules.stored_scheme
        if scheme is None or not self.layout.is_gptq:
            return
        linear = modules.first
        spec = linear.spec
        order_is_known = linear.places("g_idx") or self.model.quantization.static_groups
        if scheme.desc_act and spec.groups > 1 and not order_is_known:
            yield refused(ACT_ORDER_UNSUPPORTED, "`desc_act` is true, but the checkpoint has no g_idx", _SOURCE)
        # A block of experts has its kernel chosen before any tensor is seen.
        if roles.expert_of(linear.name) and scheme.sym is not False and not plugin.expert_coding(spec).symmetric:
            yield refused(SCHEME_UNSUPPORTED, "`sym` is true, but the experts are asymmetric", _SOURCE)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if not self.claimed:
            yield from super().check_layer(name, spec)
            return
        yield from self._check_values(spec)
        is_falcon_qkv = self.model.model_type == "falcon" and roles.leaf(name) == "query_key_value"
        if is_falcon_qkv and not self.layout.is_gptq:
            reason = "vLLM rearranges Falcon's query_key_value as it loads, which only plain GPTQ survives"
            yield refused(ENGINE_CANNOT_LOAD, reason, "model code")
        elif not spec.full_groups:
            yield refused(SCHEME_UNSUPPORTED, "for the plugin, g_idx must make groups of one size", _SOURCE)
        else:
            yield from self._check_kernel(name, spec)

    def _check_values(self, spec: Spec) -> Iterator[Objection]:
        all_ones = self.layout is GPTQ and has_all_ones_zeros(spec)
        if all_ones and not plugin.reads_all_ones_zeros(self.model.quantization):
            reason = "the checkpoint has all-ones zero points, and the config does not say which reading is meant"
            yield refused(SCHEME_UNSUPPORTED, reason, _SOURCE)
        if not spec.scales_fit_fp16 and self._computes_in_float16:
            yield refused(SCHEME_UNSUPPORTED, "the model runs in float16, which cannot hold some scales", _SOURCE)

    def _check_kernel(self, name: str, spec: Spec) -> Iterator[Objection]:
        kernel = self.kernel(name, spec)
        if kernel is None:
            yield self._no_kernel(name, spec)
        elif kernel is Kernel.EXLLAMA:
            yield from check_exllama_overflow(spec, self.exllama_tokens)
            if spec.scales_fit_fp16:  # otherwise they are refused already
                yield from self.check_float16(spec)

    def _no_kernel(self, name: str, spec: Spec) -> Objection:
        """The refusal of a layer that no kernel takes. It blames the ranks unless the zero points may be the cause."""
        form = f"{spec.inputs} x {spec.outputs} with {scheme_in_words(spec)}"
        reason = f"no kernel on {self.target.gpu.name} takes a layer of {form}"
        rule = SCHEME_UNSUPPORTED
        has_awkward_zeros = spec.zero_past_top or _needs_exllama(name, spec)
        if spec.zero_past_top:
            reason += f", and a zero point of {1 << spec.bits}"
        elif has_awkward_zeros:
            reason += ", and asymmetric zero points"
        if self.target.tp > 1:
            reason += f", split among {self.target.tp} ranks"
            if not has_awkward_zeros:
                rule = TP_MISALIGNED
        return refused(rule, reason, _SOURCE)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        if not self.claimed:
            return super().kernel(name, spec)
        return plugin_kernel(self.layer(name, spec), self._computes_in_float16)

    def needs_float16(self) -> bool:
        if not self.claimed:
            return super().needs_float16()
        return any(_needs_exllama(linear.name, linear.spec) for linear in self.summary.samples)

    @property
    def _computes_in_float16(self) -> bool:
        return self.float_type != BFLOAT16


def _needs_exllama(name: str, spec: Spec) -> bool:
    return plugin.needs_exllama(spec) and not roles.expert_of(name)
