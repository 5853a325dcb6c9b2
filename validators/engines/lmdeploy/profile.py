"""lmdeploy's TurboMind engine. Its Python loaders were run in 0.7.3 and 0.18; the engine itself was only read."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.layouts.turbomind.reader import stated_tp
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.objections import (
    Objection,
    check_unwrapped_zeros,
    check_words,
    refused,
    refused_for,
    wrong,
)
from gptqkit.validators.engines.profile import Profile, quoted
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules

_OLDEST_CAPABILITY = 70
# The architectures that TurboMind has, without their endings.
_EVERY_RELEASE = (
    "Llama",
    "Qwen2",
    "Qwen2Moe",
    "Qwen3",
    "Qwen3Moe",
    "Mixtral",
    "InternLM2",
    "InternLM3",
    "InternVLChat",
)
_OLD_ONLY = ("Mistral", "Baichuan", "BaiChuan", "InternLM", "QWen", "DeepseekV2", "ChatGLM", "Llava", "Molmo")
_NEW_ONLY = ("Glm4MoeLite", "GptOss", "Qwen3_5", "Qwen3_5Moe", "Qwen2VL", "Qwen2_5_VL", "InternVL", "InternS1")
_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "Model")


class Lmdeploy(Profile):
    """lmdeploy, with `--backend turbomind`."""

    name = "lmdeploy"
    package = "lmdeploy"

    @property
    def _has_new_loader(self) -> bool:
        """Whether the facts of 0.18 apply, or those of 0.7.3."""
        return self.target.since("0.10")

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        if self._has_new_loader:
            return (GPTQ, AWQ, COMPRESSED_TENSORS)
        return (GPTQ, AWQ)

    @property
    def uniform(self) -> bool:
        return True

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since("0.12.3") or self.layout.is_workspace

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return roles.is_router(name) or roles.is_head(name)

    def declared(self, modules: LikeModules) -> Scheme | None:
        """It has no per-module settings, and never looks at `bits`."""
        if self.layout.is_workspace:
            return Scheme()
        if self.layout is COMPRESSED_TENSORS:
            groups = as_object(self.summary.written_settings.get("config_groups"))
            weights = as_object(as_object(groups.get("group_0")).get("weights"))
            return Scheme(group_size=weights.get("group_size") or -1)
        return self.model.quantization.base._replace(bits=None)

    def as_declared(self, spec: Spec, scheme: Scheme) -> Spec:
        """It believes `desc_act` even of a layer with one group."""
        believed = super().as_declared(spec, scheme)
        if self.layout.is_gptq:
            return believed._replace(act_order=bool(scheme.desc_act))
        return believed

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return True

    def cannot_open(self) -> Objection | None:
        if self.target.gpu.capability < _OLDEST_CAPABILITY:
            return refused(ENGINE_CANNOT_LOAD, "TurboMind needs an NVIDIA GPU of sm70 or later", "gemm kernels")
        architecture = self.model.config.architecture or "unnamed"
        if architecture not in self._architectures():
            return refused(ENGINE_CANNOT_LOAD, f"TurboMind has no {architecture} model", "supported_models.py")
        if self.layout.is_workspace:
            return self._cannot_open_workspace()
        if self.layout not in (*self.output_layouts, GPTQ_V2, DENSE):
            return self.unknown_layout()
        return self.lacks_quantization_config()

    def _architectures(self) -> set[str]:
        """The model classes that this release has."""
        families = list(_EVERY_RELEASE)
        if not self.target.since("0.14"):
            families += _OLD_ONLY
        if self._has_new_loader:
            families += _NEW_ONLY
        return {family + ending for family in families for ending in _ENDINGS}

    def _cannot_open_workspace(self) -> Objection | None:
        if self._has_new_loader:
            return refused(ENGINE_CANNOT_LOAD, "it has read no workspace since 0.10", "turbomind.py")
        if self.target.since("0.8"):
            return wrong(ENGINE_DEFECT, "0.8 and 0.9 accept a workspace and never load its weights", "commit c6e7fd579")
        tp = stated_tp(self.model)
        if tp != self.target.tp:
            return refused(TP_MISALIGNED, f"the workspace was split for --tp {tp}", "config.yaml")
        return None

    def check_model(self) -> Iterator[Objection]:
        if self.layout.is_workspace:
            return
        yield from self.check_heads()
        yield from self.check_common()
        yield from self._check_repeated_kv_heads()
        if self.layout.is_packed and not self._has_new_loader:
            for name in self.summary.dense_modules:
                yield refused(ENGINE_CANNOT_LOAD, "it expects every projection to be packed", "policy.py", name)
        for name in self.summary.nonzero_biases():
            if not self._adds_bias(name):
                yield wrong(ENGINE_DEFECT, "it never adds this bias", "the engine's layers", name)

    def _check_repeated_kv_heads(self) -> Iterator[Objection]:
        kv_heads = self.model.config.text.kv_heads
        cannot_repeat = self.target.since("0.7") and not self.target.since("0.9.2")
        if cannot_repeat and kv_heads and self.target.tp > kv_heads:
            yield refused(TP_MISALIGNED, "before 0.9.2 it cannot repeat quantized kv heads across ranks", "module.py")

    def _adds_bias(self, module: str) -> bool:
        """It has biases in attention, though not in the old loader's Llama, and everywhere in GPT-OSS."""
        if self.model.model_type == "llama" and not self._has_new_loader:
            return False
        return ".self_attn." in module or self.model.model_type == "gpt_oss"

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if self.layout.is_workspace:
            return
        yield from check_words(spec)
        if spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "TurboMind has no act-order (`desc_act`)", "converter.py")
        yield from refused_for(self._scheme_refusals(spec), "it does not take this layer", "converter.py")
        if self.layout.is_gptq:
            yield from self._check_gptq_unpacking(spec)
        # It pads the MLP for itself, so the ranks can cut a group only in attention.
        is_attention_output = roles.leaf(name) in ("o_proj", "wo")
        cut = self.refuse_partial_group(name, spec, "attention.py")
        if is_attention_output and cut and not spec.short_last_group:
            yield cut

    def _scheme_refusals(self, spec: Spec) -> list[Reason]:
        sizes = (32, 128) if self.layout is COMPRESSED_TENSORS else (128,)
        check = SpecCheck(spec).group_size(*sizes).whole_groups()
        if self.layout.is_gptq:
            return check.symmetric().reasons
        return check.bits(4).reasons

    def _check_gptq_unpacking(self, spec: Spec) -> Iterator[Objection]:
        """It unpacks every GPTQ layer as 4-bit v1, without checking."""
        source = "weight_format.py"
        if spec.bits != 4:
            yield wrong(SCHEME_UNSUPPORTED, f"it unpacks these {spec.bits}-bit codes as 4-bit ones", source)
        if self.layout is GPTQ_V2:
            yield wrong(SCHEME_UNSUPPORTED, "it reads v2 zero points as v1, so every weight is one step off", source)
        else:
            yield from check_unwrapped_zeros(spec, source)

    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        return Kernel.TURBOMIND

    def command(self, path: str) -> str:
        return f"lmdeploy serve api_server {quoted(path)} --backend turbomind{self.tp_flag('--tp')}"
