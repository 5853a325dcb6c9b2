"""lmdeploy's TurboMind engine. Its Python loaders were run in 0.7.3 and 0.18; the engine itself was only read."""

from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.turbomind.reader import stated_tp
from gptqkit.formats.quantization_config import Scheme
from gptqkit.validators.engines.profile import Objection, Profile, quoted, refused, wrong
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules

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
    package = "lmdeploy"
    oldest = (0, 7, 3)
    newest = (0, 18, 0)

    @property
    def _current(self) -> bool:
        return self.target.since(0, 10)

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("gptq", "awq", "compressed-tensors") if self._current else ("gptq", "awq")

    @property
    def uniform(self) -> bool:
        return True

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since(0, 12, 3) or self.layout == "turbomind"

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return roles.is_router(name) or roles.is_head(name)

    def declared(self, kind: LikeModules) -> Scheme | None:
        """It has no per-module settings, and never looks at `bits`."""
        if self.layout == "turbomind":
            return Scheme()
        if self.layout == "compressed-tensors":
            weights = as_object(
                as_object(as_object(self.summary.written_label.get("config_groups")).get("group_0")).get("weights")
            )
            return Scheme(group_size=weights.get("group_size") or -1)
        return self.model.quantization.base._replace(bits=None)

    def as_labelled(self, spec: Spec, scheme: Scheme) -> Spec:
        seen = super().as_labelled(spec, scheme)
        return seen._replace(act_order=bool(scheme.desc_act)) if self.layout.startswith("gptq") else seen

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return True

    def cannot_open(self) -> Objection | None:
        target, architecture = self.target, self.summary.architecture or ""
        if target.gpu.capability < 70:
            return refused(ENGINE_CANNOT_LOAD, "TurboMind needs an NVIDIA GPU of sm70 or later", "gemm kernels")
        known = _EVERY_RELEASE + (() if target.since(0, 14) else _OLD_ONLY) + (_NEW_ONLY if self._current else ())
        if architecture not in {family + ending for family in known for ending in _ENDINGS}:
            return refused(
                ENGINE_CANNOT_LOAD, f"TurboMind has no {architecture or 'unnamed'} model", "supported_models.py"
            )
        if self.layout == "turbomind":
            return self._check_workspace()
        return self.lacks_label() if self.layout in (*self.layouts, "gptq-v2", "dense") else self.unknown_layout()

    def _check_workspace(self) -> Objection | None:
        if self._current:
            return refused(ENGINE_CANNOT_LOAD, "it has read no workspace since 0.10", "turbomind.py")
        if self.target.since(0, 8):
            return wrong(ENGINE_DEFECT, "0.8 and 0.9 accept a workspace and never load its weights", "commit c6e7fd579")
        if (tp := stated_tp(self.model)) != self.target.tp:
            return refused(TP_MISALIGNED, f"the workspace was split for --tp {tp}", "config.yaml")
        return None

    def check_model(self) -> Iterator[Objection]:
        summary, tp = self.summary, self.target.tp
        if self.layout == "turbomind":
            return
        yield from self.check_heads()
        yield from self.check_common()
        if summary.kv_heads and tp > summary.kv_heads and self.target.since(0, 7) and not self.target.since(0, 9, 2):
            yield refused(TP_MISALIGNED, "before 0.9.2 it cannot repeat quantized kv heads across ranks", "module.py")
        for name in () if self._current or self.layout == "dense" else summary.dense_modules:
            yield refused(ENGINE_CANNOT_LOAD, "it expects every projection to be packed", "policy.py", name)
        for name in summary.biased_modules(zero=False):
            is_llama_attention = self.model.model_type == "llama" and not self._current
            if ".self_attn." not in name and self.model.model_type != "gpt_oss" or is_llama_attention:
                yield wrong(ENGINE_DEFECT, "it never adds this bias", "the engine's layers", name)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if self.layout == "turbomind":
            return
        yield from self.check_words(spec)
        gptq = self.layout.startswith("gptq")
        if spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "TurboMind has no act-order (`desc_act`)", "converter.py")
        limits = (
            SpecCheck(spec).group_size(*((32, 128) if self.layout == "compressed-tensors" else (128,))).whole_groups()
        )
        for reason in (limits.symmetric() if gptq else limits.bits(4)).reasons:
            yield refused(SCHEME_UNSUPPORTED, f"it does not take this layer: {reason}", "converter.py")
        if gptq and spec.bits != 4:
            yield wrong(SCHEME_UNSUPPORTED, f"it unpacks these {spec.bits}-bit codes as 4-bit ones", "weight_format.py")
        if self.layout == "gptq-v2":
            yield wrong(
                SCHEME_UNSUPPORTED,
                "it reads v2 zero points as v1, so every weight is one step off",
                "weight_format.py",
            )
        elif gptq:
            yield from self.check_unwrapped_zeros(spec, "weight_format.py")
        # It pads the MLP for itself.
        if roles.leaf(name) in ("o_proj", "wo") and not spec.short_last_group and self.cuts_group(name, spec):
            yield refused(*self.cut_group(name, spec), "attention.py")

    def kernel(self, name: str, spec: Spec) -> str | None:
        return "TurboMind"

    def command(self, path: str) -> str:
        return f"lmdeploy serve api_server {quoted(path)} --backend turbomind{self.tp_flag('--tp')}"
