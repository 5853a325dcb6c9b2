"""vLLM 0.6 to 0.35. docs/engines.md says which releases were run or read."""

from collections.abc import Iterator
from typing import ClassVar

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.exllama import kernel_finds_groups
from gptqkit.formats.quantization_config import Scheme
from gptqkit.validators.engines.profile import Objection, Profile, exllama_overflow, quoted, refused, wrong
from gptqkit.validators.engines.releases import model_type_objection
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_DEFECT,
    ENGINE_SUSPECT,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.engines.vllm_kernels import MARLIN_GROUP_SIZES, Shard, choose_kernel

_STOCK = ("gptq", "gptq-v2", "awq", "compressed-tensors", "dense")
_REQUIRED_KEYS = {"bits": int, "group_size": int, "desc_act": bool, "sym": bool}


class Vllm(Profile):
    package = "vllm"
    with_plugin: ClassVar[str | None] = "vllm+gptqkit"
    oldest = (0, 6)
    newest = (0, 35, 0)

    # What changed, and when. SGLang overrides these.
    @property
    def has_gptq_method(self) -> bool:
        """The separate `gptq` method, which gave the exllama kernel whatever Marlin would not take."""
        return not self.target.since(0, 22)

    @property
    def has_act_order(self) -> bool:
        return not self.target.since(0, 30)

    @property
    def has_dynamic(self) -> bool:
        return self.target.since(0, 7, 3)

    @property
    def finds_dense_modules(self) -> bool:
        """From the safetensors headers, with no rule in the config."""
        return self.target.since(0, 11)

    @property
    def honours_v2(self) -> bool:
        return self.target.since(0, 11, 1)

    @property
    def pads_tiles(self) -> bool:
        return self.target.since(0, 24)

    @property
    def has_wna16_experts(self) -> bool:
        return self.target.since(0, 7, 3)

    @property
    def has_zero_points(self) -> bool:
        """In compressed-tensors checkpoints."""
        return self.target.since(0, 8, 5)

    @property
    def marlin_capability(self) -> int:
        return 75 if self.target.since(0, 14) else 80

    @property
    def knows_rope_parameters(self) -> bool:
        return self.target.since(0, 12)

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("gptq", "awq", "compressed-tensors", "gptq-v2")

    @property
    def uniform(self) -> bool:
        return super().uniform or (self.layout.startswith("gptq") and not self.has_dynamic)

    @property
    def _is_newest_vllm(self) -> bool:
        """For facts that were looked up in 0.35 alone."""
        return self.package == "vllm" and self.target.since(0, 35)

    @property
    def knows_gptqmodel_names(self) -> bool:
        """It runs this family on transformers' own model code, whose names those are."""
        return self._is_newest_vllm and self.model.model_type == "phimoe"

    def avoids(self, name: str, spec: Spec) -> list[Reason]:
        """Another format only to reach a slow fallback kernel is a worse rescue than finer groups."""
        return [] if self.layout == self.model.layout.name else SpecCheck(spec).group_size(*MARLIN_GROUP_SIZES).reasons

    def declared(self, kind: LikeModules) -> Scheme | None:
        if not self.layout.startswith("gptq"):
            return kind.stored_scheme if self.layout == "compressed-tensors" else Scheme()
        spec = kind.first.spec
        by_top_level = roles.expert_of(kind.first.name) and self.kernel(kind.first.name, spec) != "Marlin MoE"
        return (
            self.model.quantization.base
            if not self.has_dynamic or (by_top_level and kind.fused_scheme)
            else kind.fused_scheme
        )

    def cannot_open(self) -> Objection | None:
        label = self.summary.written_label
        if self.layout == "marlin" and self.model.quantization.method != "gptqkit":
            return self._check_original_marlin()
        if self.layout not in _STOCK:
            return self.unknown_layout()
        if self.layout.startswith("gptq") and label and self.model.quantization.method != "auto-round":
            needed = _REQUIRED_KEYS | {"quant_method": str}
            if self.has_gptq_method:
                del needed["sym"]
            if absent := [key for key, kind in needed.items() if not isinstance(label.get(key), kind)]:
                reason = f"it needs {', '.join(f'`{key}`' for key in absent)} in the config, with JSON's own types"
                return refused(ENGINE_CANNOT_LOAD, reason, "auto_gptq.py")
        return self.lacks_label()

    def _check_original_marlin(self) -> Objection | None:
        if self.target.since(0, 10, 2):
            return refused(ENGINE_CANNOT_LOAD, "it dropped Marlin's `B` and `s` checkpoints in 0.10.2", "PR 23204")
        return None

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        # It reorders this module's first dimension as if that held a dense weight's outputs.
        reordered = (self.model.model_type, roles.leaf(name)) == ("bloom", "query_key_value")
        return super().must_be_dense(name, spec) or (reordered and self._is_newest_vllm)

    def check_common(self) -> Iterator[Objection]:
        yield from super().check_common()
        if self.model.model_type in ("qwen3", "qwen3_moe") and self._is_newest_vllm:
            for name in self.summary.biased_modules(zero=False):
                if roles.leaf(name) == "o_proj":
                    yield wrong(ENGINE_DEFECT, "it builds o_proj without its bias", "qwen3.py", name)

    def check_model(self) -> Iterator[Objection]:
        summary = self.summary
        yield from self.check_heads()
        yield from self.check_common()
        yield from model_type_objection(self.model, self.target)
        if not self.target.since(0, 4, 1) and self.package == "vllm":
            for name in summary.biased_modules(zero=True, declared=False):
                yield refused(
                    ENGINE_CANNOT_LOAD, "it fails with a KeyError on a bias that the model lacks", "issue 3980", name
                )
        if self.layout.startswith("gptq"):
            yield from self._check_dense_modules()
            for linear in summary.disagreeing_orders if self.has_act_order else ():
                reason = "it keeps one g_idx for a fused layer, and the parts disagree"
                yield wrong(ACT_ORDER_UNSUPPORTED, reason, "gptq.py", linear.name)
        for kind in summary.kinds:
            if roles.is_unstacked_expert(self.model.model_type, kind.first.name):
                reason = "it expects this family's experts stacked, and leaves them uninitialised"
                yield wrong(ENGINE_DEFECT, reason, "gpt_oss.py", kind.first.name)
        if summary.has_experts:
            for name in summary.biased_modules(zero=False):
                if roles.expert_of(name) and self.kernel(name, self.model.linears[name].spec) == "Triton MoE":
                    yield wrong(
                        ENGINE_DEFECT, "its Triton expert kernel drops the experts' biases", "moe_wna16.py", name
                    )

    def _check_dense_modules(self) -> Iterator[Objection]:
        label, stacks = self.model.quantization, {kind.first.name.partition(".0.")[0] for kind in self.summary.kinds}
        for name in () if self.finds_dense_modules else self.summary.dense_modules:
            rule = label.dynamic_rule(roles.served_name(name), exclusions_first=False) if self.has_dynamic else None
            if (
                (rule is None or rule[1] is not None)
                and name.startswith(tuple(stacks))
                and roles.split_of(name) != "none"
            ):
                yield refused(ENGINE_CANNOT_LOAD, "it expects this dense module to be packed", "gptq.py", name)

    def as_labelled(self, spec: Spec, scheme: Scheme) -> Spec:
        seen = super().as_labelled(spec, scheme)
        base = self.model.quantization.base
        # The top-level flag is refused before any rule is looked at.
        if not self.has_act_order and self.layout.startswith("gptq") and base.desc_act and base.group_size != -1:
            return seen._replace(act_order=True)
        return seen

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return self._takes_exllama(name, spec) or not spec.symmetric

    def _takes_exllama(self, name: str, spec: Spec) -> bool:
        return self.layout.startswith("gptq") and self.has_gptq_method and not self._marlin_config(spec)

    def _marlin_config(self, spec: Spec) -> bool:
        has_zeros = not spec.symmetric and not self.layout.startswith("gptq")
        supported = spec.bits == 4 if has_zeros else spec.bits in (4, 8) and spec.symmetric
        return (
            self.target.gpu.capability >= self.marlin_capability and supported and spec.group_size in MARLIN_GROUP_SIZES
        )

    def _shard(self, name: str, spec: Spec) -> Shard:
        outputs = self.summary.fused_rank_outputs(name, spec.outputs, self.target.tp)
        return Shard(spec, int(self.rank_inputs(name, spec)), int(outputs), self.model.dtype != BFLOAT16)

    def kernel(self, name: str, spec: Spec) -> str | None:
        if roles.expert_of(name):
            return self._expert_kernel(name, spec)
        if self.layout == "marlin":
            return "Marlin"
        if self._takes_exllama(name, spec):
            return "Exllama"
        if self.layout == "awq":
            return "Marlin" if self._marlin_config(spec) else "AWQ"
        return choose_kernel(self._shard(name, spec), self.target.gpu, self.pads_tiles)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from self.check_words(spec)
        objections = list(self._check_config_gate(name, spec)) or list(self._check_split(name, spec))
        if objections:
            yield from objections
        elif roles.expert_of(name):
            yield from self._check_expert(name, spec)
        elif self.layout == "marlin":
            yield from self._check_original_layer(name, spec)
        elif self._takes_exllama(name, spec):
            yield from self._check_exllama(name, spec)
        else:
            yield from self._check_chosen_kernel(name, spec)

    def _check_config_gate(self, name: str, spec: Spec) -> Iterator[Objection]:
        if spec.act_order and not self.has_act_order:
            yield refused(ACT_ORDER_UNSUPPORTED, "it dropped act-order (`desc_act`) in 0.30", "PR 54809")
        limits, gpu = SpecCheck(spec), self.target.gpu
        if self.layout.startswith("gptq") and not self.has_gptq_method:
            limits.bits(4, 8).symmetric().group_size(*MARLIN_GROUP_SIZES)
        elif self.layout == "awq" and gpu.rocm and spec.groups > 1 and not roles.expert_of(name):
            limits.group_size(32, 64, 128)
        elif self.layout == "compressed-tensors":
            limits.bits(4, 8).require(spec.symmetric or self.has_zero_points, "its zero points are asymmetric")
        for reason in limits.reasons:
            yield refused(SCHEME_UNSUPPORTED, f"it does not take this layer: {reason}", "auto_gptq.py")
        if not gpu.rocm and gpu.capability < (60 if self._takes_exllama(name, spec) else 75):
            yield refused(ENGINE_CANNOT_LOAD, f"it has no kernel for this layout on {gpu.name}", "marlin_utils.py")

    def _check_split(self, name: str, spec: Spec) -> Iterator[Objection]:
        tp, word = self.target.tp, 32 if spec.bits == 3 else 32 // spec.bits
        sizes = {"inputs": self.rank_inputs(name, spec), "outputs": self.summary.rank_outputs(name, spec.outputs, tp)}
        for side, size in sizes.items():
            if size % word:
                rule = TP_MISALIGNED if tp > 1 else SCHEME_UNSUPPORTED
                yield refused(rule, f"a rank's {size:g} {side} do not fill whole packed words", "linear.py")

    def _check_original_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        inputs, outputs = self.rank_inputs(name, spec), self.summary.rank_outputs(name, spec.outputs, self.target.tp)
        one_group_left = inputs == spec.group_size != spec.inputs
        if self.target.gpu.capability < 80 or spec.group_size not in (-1, 128):
            yield refused(ENGINE_CANNOT_LOAD, "`B` and `s` need sm80 or later, and group size -1 or 128", "marlin.py")
        elif inputs % 128 or outputs % 64 or one_group_left:
            yield refused(
                TP_MISALIGNED, f"a rank's {inputs:g} x {outputs:g} cannot be cut from Marlin's tiles", "marlin.py"
            )
        yield from self.check_float16(spec)

    def _check_exllama(self, name: str, spec: Spec) -> Iterator[Objection]:
        inputs = self.rank_inputs(name, spec)
        if self.cuts_group(name, spec) or spec.short_last_group:
            rule, reason = self.cut_group(name, spec)
            yield refused(rule, f'{reason} ("input size is not aligned")', "gptq.py")
        else:
            yield from self._check_exllama_groups(inputs, spec)
        if spec.act_order and inputs != spec.inputs and self.target.gpu.rocm and spec.bits in (4, 8):
            reason = "on ROCm, its kernel for an act-order layer split across ranks truncates partial sums"
            yield wrong(ACT_ORDER_UNSUPPORTED, reason, "q_gemm.cu, issue 7374")
        stored_v2 = self.layout == "gptq-v2"
        labelled_v2 = (
            self.model.quantization.format == "gptq_v2" if self.layout == self.model.layout.name else stored_v2
        )
        if stored_v2 != (labelled_v2 and self.honours_v2):
            reason = f"it reads these zero points as {'v1' if stored_v2 else 'v2'}, so every weight is one step off"
            yield wrong(SCHEME_UNSUPPORTED, reason, "gptq.py")
        elif not stored_v2:
            yield from self.check_unwrapped_zeros(spec, "q_gemm.cu")
        yield from self.check_float16(spec)
        yield from exllama_overflow(spec, 50)

    def _check_exllama_groups(self, inputs: float, spec: Spec) -> Iterator[Objection]:
        if inputs % 32 or (spec.groups > 1 and not kernel_finds_groups(spec.group_size)):
            reason = f"its exllama kernel misreads groups of {spec.group_size} in {inputs:g} inputs"
            yield wrong(SCHEME_UNSUPPORTED, reason, "q_gemm.cu")

    def _check_chosen_kernel(self, name: str, spec: Spec) -> Iterator[Objection]:
        kernel, shard = self.kernel(name, spec), self._shard(name, spec)
        if self.cuts_group(name, spec) or spec.short_last_group:
            rule, reason = self.cut_group(name, spec)
            if kernel and self.layout.startswith("gptq") and spec.group_size < spec.inputs and not spec.act_order:
                yield wrong(rule, f"{reason}, and its {kernel} kernel does not notice", "mixed_precision/")
            else:
                yield refused(rule, reason, "mixed_precision/")
        elif kernel is None and spec.act_order and shard.inputs != spec.inputs and self.target.gpu.rocm:
            yield refused(
                ACT_ORDER_UNSUPPORTED,
                "no ROCm kernel takes an act-order layer split across ranks",
                "mixed_precision/",
            )
        elif kernel is None:
            rule = TP_MISALIGNED if self.target.tp > 1 else SCHEME_UNSUPPORTED
            form = f"{shard.inputs} x {shard.outputs}, {spec.bits} bits, group size {spec.group_size}"
            yield refused(rule, f"no kernel on {self.target.gpu.name} takes a layer of {form}", "mixed_precision/")
        elif kernel == "Exllama":
            yield from self._check_exllama_groups(shard.inputs, spec)
            yield from exllama_overflow(spec, 50)
        elif kernel == "RDNAHybridW4A16" and self.layout.startswith("gptq") and self._is_newest_vllm:
            reason = "it hands this kernel GPTQ's unused `qzeros`, in a shape that the kernel's source rejects"
            yield Objection("served", ENGINE_SUSPECT, reason, "rdna_hybrid_w4a16.py")
        if not spec.scales_fit_fp16 and self.model.dtype != BFLOAT16:
            yield from self.check_float16(spec)

    def _expert_sizes(self, name: str, spec: Spec) -> tuple[int, int]:
        """The hidden size, and the expert's width on one rank."""
        hidden, width = (spec.outputs, spec.inputs) if roles.split_of(name) == "row" else (spec.inputs, spec.outputs)
        return hidden, width // self.target.tp

    def _expert_kernel(self, name: str, spec: Spec) -> str | None:
        hidden, width = self._expert_sizes(name, spec)
        step = max(spec.group_size, 1 if self.pads_tiles else 64)
        if self._marlin_config(spec) and hidden % 128 == width % step == 0:
            return "Marlin MoE"
        if self.has_wna16_experts:
            return "Triton MoE"
        # Until then, Mixtral's experts ran as separate dense layers.
        return "Exllama" if self.model.model_type == "mixtral" else None

    def _check_expert(self, name: str, spec: Spec) -> Iterator[Objection]:
        kernel, (hidden, width), size = self._expert_kernel(name, spec), self._expert_sizes(name, spec), spec.group_size
        if kernel == "Marlin MoE":
            if width == size < hidden:
                reason = f"with {width} expert channels a rank, equal to the group size, it permutes the scales wrongly"
                yield wrong(ENGINE_DEFECT, reason, "int_wna16.py, PR 50196")
        elif kernel == "Exllama":
            yield from self._check_exllama(name, spec)
        elif kernel is None:
            yield refused(SCHEME_UNSUPPORTED, "it has no kernel for these experts", "gptq_marlin.py")
        else:
            limits = SpecCheck(spec).bits(4, 8).whole_groups().require(size != -1, "its group size is -1")
            for limit in limits.reasons:
                yield refused(SCHEME_UNSUPPORTED, f"its Triton expert kernel fails here: {limit}", "moe_wna16.py")
            if spec.act_order:
                yield refused(ACT_ORDER_UNSUPPORTED, "its Triton expert kernel has no act-order", "moe_wna16.py")
            if size > 0 and width % min(size, 32):
                yield refused(TP_MISALIGNED, f"a rank's {width} expert channels are no multiple of 32", "moe_wna16.py")
            if self.layout == "gptq-v2" and not spec.symmetric:
                yield wrong(SCHEME_UNSUPPORTED, "it reads the experts' zero points as v1", "moe_wna16.py")
            elif self.layout == "gptq":
                yield from self.check_unwrapped_zeros(spec, "moe_wna16.py")

    def needs_float16(self) -> bool:
        kinds = self.summary.kinds
        only_half = self.layout == "marlin" or any(self._takes_exllama(x.first.name, x.first.spec) for x in kinds)
        return only_half and self.model.dtype == BFLOAT16

    def command(self, path: str) -> str:
        dtype = " --dtype float16" if self.needs_float16() else ""
        return f"vllm serve {quoted(path)}{self.tp_flag('--tensor-parallel-size')}{dtype}"
