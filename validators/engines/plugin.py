"""vLLM with our plugin. It restates the choices made in serving/, and tests/serving holds the two together."""

import math
from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import exllama, marlin, prepacked, rocm
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.codec import Codec
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.validators.engines.profile import Objection, exllama_overflow, refused
from gptqkit.validators.engines.releases import model_type_objection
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
from gptqkit.validators.engines.vllm import Vllm
from gptqkit.validators.engines.vllm_kernels import MARLIN_GROUP_SIZES, Shard, choose_kernel

_SOURCE = "gptqkit's plugin"
_DENSE_ONLY = {"llama4": "qkv_proj", "llama4_text": "qkv_proj"}


def _split_size(spec: Spec, inputs: int) -> int | None:
    """The largest usual group size that divides both the stored groups and a rank's inputs."""
    common = math.gcd(max(spec.group_size, 0), inputs)
    return next((size for size in (128, 64, 32) if common % size == 0), None)


def _has_asymmetric_bytes(name: str, spec: Spec) -> bool:
    return spec.bits == 8 and not spec.symmetric and not roles.expert_of(name)


class VllmWithPlugin(Vllm):
    """A checkpoint that the plugin does not claim is judged as stock vLLM's."""

    oldest = (0, 35)

    def __init__(self, summary: ModelSummary, target: Target, layout: Layout | None = None) -> None:
        super().__init__(summary, target, layout)
        self._planned = layout is not None

    @property
    def _prepacked(self) -> bool:
        return isinstance(LAYOUTS.get(self.layout), prepacked.Prepacked)

    @cached_property
    def claimed(self) -> bool:
        if self._prepacked:
            return self.model.quantization.method == prepacked.METHOD or self.target.since(0, 10, 2)
        if self.has_act_order or not self.layout.startswith("gptq"):
            return False
        if self._planned:
            return any(kind.first.spec.act_order for kind in self.summary.kinds)
        label = self.summary.written_label
        rules = [as_object(rule) for key, rule in as_object(label.get("dynamic")).items() if key[:2] != "-:"]
        return str(label.get("quant_method")).lower() == "gptq" and any(
            scheme.get("desc_act") and scheme.get("group_size") != -1 for scheme in (label, *(label | x for x in rules))
        )

    def cannot_open(self) -> Objection | None:
        if not self.claimed:
            return super().cannot_open()
        if not self.target.since(*self.oldest):
            return refused(ENGINE_TOO_OLD, "the plugin needs the internals of 0.35", _SOURCE)
        if not self.target.gpu.rocm and self.target.gpu.capability < 60:
            return refused(ENGINE_CANNOT_LOAD, f"it has no kernel on {self.target.gpu.name}", _SOURCE)
        return self.lacks_label()

    def check_model(self) -> Iterator[Objection]:
        if not self.claimed:
            yield from super().check_model()
            return
        summary, model = self.summary, self.model
        yield from self.check_heads()
        # It undoes GPTQModel's renaming of Mixtral's experts.
        restored = summary.renamed if model.model_type != "phi3" else None
        yield from (x for x in self.check_common() if x.rule != ENGINE_CANNOT_LOAD or x.module != restored)
        yield from model_type_objection(model, self.target)
        for linear in summary.disagreeing_orders:
            reason = "it keeps one input order for a fused layer, and the parts disagree"
            yield refused(ACT_ORDER_UNSUPPORTED, reason, _SOURCE, linear.name)
        for name in summary.biased_modules(zero=False) if summary.has_experts else ():
            if roles.expert_of(name) and self.kernel(name, model.linears[name].spec) == "Triton MoE":
                yield refused(ENGINE_DEFECT, "its Triton expert kernel would drop the experts' biases", _SOURCE, name)

    def check_kind(self, kind: LikeModules) -> Iterator[Objection]:
        """The plugin goes by the tensors. Only a block of experts has its kernel chosen from the config."""
        if not self.claimed:
            yield from super().check_kind(kind)
            return
        name, spec, scheme = kind.first.name, kind.first.spec, kind.stored_scheme
        if self.must_be_dense(name, spec):
            reason = "it keeps this module dense, and has no place for its tensors"
            yield refused(ENGINE_CANNOT_LOAD, reason, "model code")
            return
        if scheme and not self._prepacked:
            if (
                scheme.desc_act
                and spec.groups > 1
                and not (kind.first.places("g_idx") or self.model.quantization.static_groups)
            ):
                yield refused(ACT_ORDER_UNSUPPORTED, "`desc_act` is true, but there is no g_idx", _SOURCE)
            if roles.expert_of(name) and spec.bits >= 4 and scheme.sym is not False and not spec.symmetric:
                yield refused(SCHEME_UNSUPPORTED, "`sym` is true, but the experts are asymmetric", _SOURCE)
        yield from self.check_layer(name, spec)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if not self.claimed:
            yield from super().check_layer(name, spec)
            return
        yield from self._check_values(spec)
        family, leaf = self.model.model_type, roles.leaf(roles.fused_name(name))
        if leaf == _DENSE_ONLY.get(family) and not name.startswith("vision"):
            yield refused(ENGINE_CANNOT_LOAD, "it reorders this module's outputs wrongly if packed", "model code")
        elif (family, leaf) == ("falcon", "query_key_value") and self._prepacked:
            yield refused(ENGINE_CANNOT_LOAD, "it rearranges this module, which needs plain GPTQ", "model code")
        elif not spec.full_groups:
            yield refused(SCHEME_UNSUPPORTED, "its g_idx makes groups of unequal size", _SOURCE)
        elif (kernel := self.kernel(name, spec)) is None:
            form = f"{spec.inputs} x {spec.outputs}, {spec.bits} bits, group size {spec.group_size}"
            split = f", split among {self.target.tp} ranks" if self.target.tp > 1 else ""
            zeros = " and these zero points" if spec.zero_past_top or _has_asymmetric_bytes(name, spec) else ""
            reason = f"no kernel on {self.target.gpu.name} takes a layer of {form}{zeros}{split}"
            yield refused(TP_MISALIGNED if split and not zeros else SCHEME_UNSUPPORTED, reason, _SOURCE)
        elif kernel == "Exllama":
            yield from exllama_overflow(spec, 50)
            yield from (x for x in self.check_float16(spec) if x.status == "served")

    def _check_values(self, spec: Spec) -> Iterator[Objection]:
        all_ones = self.layout == "gptq" and (spec.zero_at_floor or spec.zero_past_top)
        if all_ones and self.model.quantization.producer.name not in ("gptqmodel", "auto-round"):
            yield refused(SCHEME_UNSUPPORTED, "its all-ones zero points have several readings", _SOURCE)
        if not spec.scales_fit_fp16 and self._float16:
            yield refused(SCHEME_UNSUPPORTED, "the scales do not survive float16", _SOURCE)

    def needs_float16(self) -> bool:
        if not self.claimed:
            return super().needs_float16()
        return self.model.dtype == BFLOAT16 and self._float16

    @cached_property
    def _float16(self) -> bool:
        """Whether it computes in float16 when started by `command`."""
        kinds = self.summary.kinds
        return self.model.dtype != BFLOAT16 or any(_has_asymmetric_bytes(x.first.name, x.first.spec) for x in kinds)

    def kernel(self, name: str, spec: Spec) -> str | None:
        if not self.claimed:
            return super().kernel(name, spec)
        codec = LAYOUTS[self.layout].codec(name, spec) if self._prepacked else None
        if roles.expert_of(name):
            return self._stacked_kernel(name, spec, codec)
        shard = self._shard(name, spec._replace(act_order=False))._replace(float16=self._float16)
        return (codec and self._own_kernel(name, shard, codec)) or self._chosen_kernel(shard)

    def _own_kernel(self, name: str, shard: Shard, codec: Codec) -> str | None:
        """The layout's kernel, if this GPU has it and a rank's share can be sliced from the packed tensors."""
        spec, gpu = shard.spec, self.target.gpu
        rows, columns = (16, 64) if codec is marlin.LINEAR else (8 if codec is rocm.TRITON else 32, 32 // spec.bits)
        outputs = self.summary.rank_outputs(name, spec.outputs, self.target.tp)
        ends_layer = outputs == spec.outputs and roles.leaf(name) not in ("q_proj", "k_proj", "gate_proj")
        if self.cuts_group(name, spec) or (shard.inputs != spec.inputs and shard.inputs % rows):
            return None
        if outputs % columns and not ends_layer:
            return None
        runs: dict[Codec, tuple[str, bool]] = {
            marlin.LINEAR: ("Marlin", gpu.capability >= 75),
            exllama.CODEC: ("Exllama", shard.float16 and spec.bits >= 4 and exllama.vllm_reads_groups(spec)),
            rocm.TRITON: ("TritonW4A16", gpu.rocm or (spec.bits == 4 and spec.group_size != 16)),
            rocm.RDNA3: ("RDNA3W4A16", gpu.name == "gfx1100"),
            rocm.HYBRID: ("RDNAHybridW4A16", gpu.name[:5] in ("gfx11", "gfx12") and gpu.name != "gfx1250"),
        }
        kernel, present = runs.get(codec, ("", False))
        return kernel if present else None

    def _chosen_kernel(self, shard: Shard) -> str | None:
        """vLLM's choice once the layer is plain and in order, with its groups split and its codes widened to suit."""
        spec, inputs, outputs, float16 = shard
        one_group = spec.groups == 1 and (spec.group_size == -1 or inputs % spec.group_size)
        size = -1 if one_group else _split_size(spec, inputs) or -(spec.groups == 1)
        if not size or inputs % 8 or outputs % (4 if spec.bits == 8 else 8):
            return None
        if spec.bits == 8 and not spec.symmetric:
            return "Exllama" if float16 and inputs % 32 == 0 and not spec.zero_at_floor else None
        for bits in (4, 8) if spec.bits <= 4 else (8,):
            form = spec._replace(bits=bits, group_size=size, symmetric=spec.symmetric or bits > spec.bits)
            fits = form.symmetric or not spec.zero_past_top
            if fits and (kernel := choose_kernel(shard._replace(spec=form), self.target.gpu, self.pads_tiles)):
                return kernel
        return None

    def _stacked_kernel(self, name: str, spec: Spec, codec: Codec | None) -> str | None:
        (hidden, width), size = self._expert_sizes(name, spec), spec.group_size
        common = math.gcd(hidden, width)
        if spec.zero_past_top and spec.bits >= 4:
            return None
        if codec is rocm.MOE:
            return "Triton MoE" if common % size == 0 or _split_size(spec, common) else None
        takes_scheme = size in MARLIN_GROUP_SIZES and (spec.symmetric or spec.bits <= 4)
        if self.target.gpu.capability >= 75 and takes_scheme and hidden % 128 == width % size == 0:
            return "Marlin MoE"
        return "Triton MoE" if _split_size(spec, common) else None
