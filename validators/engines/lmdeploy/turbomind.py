"""TurboMind, lmdeploy's first choice. Its Python loaders were run in 0.7.3 and 0.18; the engine was only read.

Up to 0.13, it allocates every layer by the config and then fills it. From 0.14, each layer is what its tensors are.
"""

import re
from collections.abc import Iterator

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import Json, as_int, as_object
from gptqkit.formats.dtypes import BFLOAT16, FLOAT16, DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.compressed_tensors import COMPRESSED_TENSORS
from gptqkit.formats.layouts.dense import DENSE
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.lmdeploy.backend import Backend, is_in_attention
from gptqkit.validators.engines.objections import (
    Objection,
    check_unwrapped_zeros,
    check_words,
    misread_zero_format,
    refused,
    refused_for,
    unknown,
    wrong,
)
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules

_OLDEST_CAPABILITY = 70
_FIRST_CAPABILITY_WITH_BFLOAT16 = 80
_METHODS = {GPTQ: "gptq", GPTQ_V2: "gptq", AWQ: "awq", COMPRESSED_TENSORS: "compressed-tensors"}
# The readers that never set `attn_bias`, up to 0.13 (deploy/source_model/).
_READERS_WITHOUT_BIAS = ("llama", "mixtral", "internlm2", "baichuan", "baichuan2", "deepseek2")
# It multiplies these into one another before it hands them over, as if they were floats (builders/mla.py).
_FOLDED_LATENTS = ("q_proj", "q_b_proj", "kv_b_proj", "o_proj")
_TOWER_HEAD_SIZES = {"qwen3_5": (64, 72), "qwen3_5-moe": (64, 72), "qwen2_vl": (64, 80)}  # by reader
_LINEAR_ATTENTION_INPUTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")


class TurboMind(Backend):
    """lmdeploy with `--backend turbomind`, for a model that it does not hand on to the PyTorch engine."""

    name = "turbomind"
    kernel = Kernel.TURBOMIND
    first_with_rope_parameters = "0.12.2"

    @property
    def _types_each_layer(self) -> bool:
        return self.target.since("0.14")

    @property
    def _reader(self) -> str | None:
        """The name of its code for this architecture."""
        reader: str | None = self.release.get("turbomind architectures", self.model.config.architecture or "")
        return reader

    @property
    def _first_group(self) -> Json:
        """The only one of compressed-tensors' groups that it looks at."""
        return as_object(as_object(self.summary.written_settings.get("config_groups")).get("group_0"))

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        layouts = (GPTQ, AWQ, COMPRESSED_TENSORS)
        return tuple(layout for layout in layouts if self.release.has("turbomind methods", _METHODS[layout]))

    @property
    def float_type(self) -> DType:
        """Before 0.18, its packed kernels have only float16."""
        has_bfloat16 = self.target.since("0.18") and self.target.gpu.capability >= _FIRST_CAPABILITY_WITH_BFLOAT16
        return BFLOAT16 if has_bfloat16 and self.model.dtype != FLOAT16 else FLOAT16

    # The config

    def cannot_open(self) -> Objection | None:
        if self.target.gpu.capability < _OLDEST_CAPABILITY:
            reason = f"TurboMind needs an NVIDIA GPU of sm70 or later, not {self.target.gpu.name}"
            return refused(ENGINE_CANNOT_LOAD, reason, "gemm kernels")
        if self.layout is DENSE or self.layout.is_workspace:
            return None
        if self.layout not in _METHODS:
            return self.profile.unknown_layout()
        return self.profile.lacks_quantization_config() or self._refuse_label()

    def _refuse_label(self) -> Objection | None:
        """It reads the label exactly as spelled, and asserts on what it does not expect."""
        settings = self.summary.written_settings
        method = settings.get("quant_method")
        if not self.release.has("turbomind methods", str(method)):
            reason = f"TurboMind does not take the `quant_method` {method!r}"
            return refused(ENGINE_CANNOT_LOAD, reason, "converter.py").from_table()
        if method == "awq" and settings.get("version") != "gemm":
            reason = f"TurboMind takes AWQ only if `version` is exactly 'gemm', not {settings.get('version')!r}"
            return refused(ENGINE_CANNOT_LOAD, reason, "converter.py")
        if method == "compressed-tensors" and self._first_group.get("format") != "pack-quantized":
            reason = "TurboMind needs 'pack-quantized' in `config_groups.group_0.format`, and ignores the top level"
            return refused(ENGINE_CANNOT_LOAD, reason, "converter.py")
        return None

    def declared(self, modules: LikeModules) -> Scheme | None:
        """It has no per-module settings, and never looks at `bits`."""
        bits = modules.first.spec.bits
        if self.layout is COMPRESSED_TENSORS:
            return Scheme(bits=bits, group_size=as_object(self._first_group.get("weights")).get("group_size") or -1)
        return self.model.quantization.base._replace(bits=bits)

    # The whole model

    def check_model(self) -> Iterator[Objection]:
        yield from self._check_repeated_kv_heads()
        yield from self._check_expert_parallel()
        yield from self._check_tower()
        for name in self.dense_projections():
            if not self._takes_dense(name):
                yield refused(ENGINE_CANNOT_LOAD, "TurboMind needs every projection packed", "policy.py", name)
        for name in self.summary.nonzero_biases():
            if not self._adds_bias(name):
                yield wrong(ENGINE_DEFECT, "TurboMind drops the module's bias", "the engine's layers", name)

    def _check_repeated_kv_heads(self) -> Iterator[Objection]:
        kv_heads = self.model.config.text.kv_heads
        if self.model.linears and not self.target.since("0.9.2") and kv_heads and self.target.tp > kv_heads:
            heads = f"{kv_heads} packed key-value heads"
            reason = f"lmdeploy before 0.9.2 cannot repeat {heads} across {self.target.tp} ranks"
            yield refused(TP_MISALIGNED, reason, "module.py")

    def _check_tower(self) -> Iterator[Objection]:
        """From 0.14 it runs Qwen's towers itself, with kernels for the published head sizes alone."""
        sizes = _TOWER_HEAD_SIZES.get(self._reader or "")
        tower = self.model.config.part("vision_config").effective
        width = as_int(tower.get("embed_dim")) or as_int(tower.get("hidden_size"))
        heads = as_int(tower.get("num_heads"))
        if self._types_each_layer and sizes and width and heads and width // heads not in sizes:
            reason = f"TurboMind needs a vision tower whose head size is {sizes[0]} or {sizes[1]}, not {width // heads}"
            yield refused(ENGINE_CANNOT_LOAD, reason, "models/")

    def _check_expert_parallel(self) -> Iterator[Objection]:
        if not self.target.expert_parallel or self.target.tp == 1:
            return
        if not self.target.since("0.15"):
            yield refused(ENGINE_CANNOT_LOAD, "TurboMind has expert parallelism only from 0.15 on", "cli/serve.py")
            return
        config = self.model.config
        experts = config.stated_size("num_experts") or config.stated_size("n_routed_experts")
        if experts and experts % self.target.tp:
            reason = f"{experts} experts do not divide among {self.target.tp} ranks"
            yield refused(TP_MISALIGNED, reason, "builders/moe.py")

    def _takes_dense(self, module: str) -> bool:
        """From 0.12.2, `modules_to_not_convert` can leave out attention, the shared experts or a layer's experts."""
        if self._types_each_layer or ".linear_attn." in module:
            return True
        if not self.target.since("0.12.2") or self.layout is COMPRESSED_TENSORS:
            return False
        left_out = names_in(self.summary.written_settings.get("modules_to_not_convert"))
        for part in ("self_attn", "shared_expert"):
            if part in module:
                return any(part in entry for entry in left_out)
        layer = re.search(r"layers\.\d+", module)
        if layer is None or roles.expert_of(module) is None:
            return False
        return any(entry.removesuffix(".") == f"model.{layer[0]}" for entry in left_out)

    def _adds_bias(self, module: str) -> bool:
        """It has biases in attention, though not in every old reader, and everywhere in GPT-OSS."""
        if self._reader in _READERS_WITHOUT_BIAS and not self._types_each_layer:
            return False
        return is_in_attention(module) or self._reader == "gpt-oss"

    # One layer

    def must_be_dense(self, name: str) -> bool:
        if self._reader == "gpt-oss":
            # It reads experts only from stacks, and up to 0.13 takes all else to be floats.
            return roles.expert_of(name) is not None or not self._types_each_layer
        return self._reader == "glm4-moe-lite" and self._types_each_layer and roles.leaf(name) in _FOLDED_LATENTS

    def doubt_of_packed(self, name: str) -> Objection | None:
        if self._types_each_layer and roles.is_head(name):
            return unknown("TurboMind loads a packed head, but is not known to run one", "models/")
        return None

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from check_words(spec)
        if spec.act_order and self.layout is COMPRESSED_TENSORS:
            yield wrong(ACT_ORDER_UNSUPPORTED, "TurboMind never reads `weight_g_idx`", "weight_format.py")
        elif spec.act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "TurboMind has no act-order (`desc_act`)", "converter.py")
        yield from refused_for(self._scheme_refusals(spec), "TurboMind", "converter.py")
        if self.layout.is_gptq:
            yield from self._check_gptq_unpacking(spec)
        if ".linear_attn." in name:
            yield from self._check_linear_attention(name, spec)
        if roles.leaf(name) == "kv_b_proj" and self.target.since("0.12.2") and not self._types_each_layer:
            yield unknown("lmdeploy 0.12.2 to 0.13 is not known to load packed latent attention", "module.py")
        yield from self.check_attention_cut(name, spec, "attention.py")

    def _scheme_refusals(self, spec: Spec) -> list[Reason]:
        sizes = self.release.get("turbomind group sizes", _METHODS[self.layout])
        check = SpecCheck(spec).group_size(*sizes).whole_groups()
        if self.layout.is_gptq:
            return check.symmetric().reasons
        return check.bits(4).reasons

    def _check_gptq_unpacking(self, spec: Spec) -> Iterator[Objection]:
        """It unpacks every GPTQ layer as 4-bit v1, without checking."""
        source = "weight_format.py"
        if spec.bits != 4:
            yield wrong(SCHEME_UNSUPPORTED, f"TurboMind unpacks {spec.bits}-bit codes as 4-bit ones", source)
        if self.layout is GPTQ_V2:
            yield misread_zero_format("TurboMind", source, stored_v2=True)
        else:
            yield from check_unwrapped_zeros(spec, source)

    def _check_linear_attention(self, name: str, spec: Spec) -> Iterator[Objection]:
        """It dequantizes linear attention: all of it up to 0.13, and then the inputs if any of them is dense."""
        if self._types_each_layer:
            inputs = [roles.sibling(name, leaf) for leaf in _LINEAR_ATTENTION_INPUTS]
            if self.layout.is_gptq and name in inputs and not all(part in self.model.linears for part in inputs):
                reason = "TurboMind joins linear attention's input projections, and cannot join GPTQ with dense ones"
                yield refused(SCHEME_UNSUPPORTED, reason, "builders/deltanet.py")
            return
        source = "source_model/qwen.py"
        if self.layout.is_gptq:
            yield refused(SCHEME_UNSUPPORTED, "TurboMind unpacks GPTQ's linear attention as AWQ", source)
        elif self.layout is COMPRESSED_TENSORS and not self.target.since("0.12.3"):
            yield refused(SCHEME_UNSUPPORTED, "TurboMind unpacks linear attention only from AWQ", source)
        elif self.layout is COMPRESSED_TENSORS and not spec.symmetric:
            yield wrong(SCHEME_UNSUPPORTED, "TurboMind drops the zero points of linear attention", source)
