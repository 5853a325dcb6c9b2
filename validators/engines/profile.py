"""What every engine profile has, and the facts that several engines share."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.kernels.reasons import Limit, Reason
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.registry import LAYOUTS
from gptqkit.formats.quantization_config import Scheme
from gptqkit.formats.rule import Rule
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_TOO_OLD,
    FP16_OVERFLOW,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules, ModelSummary
from gptqkit.validators.engines.target import Target, Version
from gptqkit.validators.rules.groups import DTYPE_MISMATCH

Status: TypeAlias = Literal["served", "refused", "silently wrong"]


class Objection(NamedTuple):
    """`source` is where in the engine the fact comes from. With the status "served" it is only a caution."""

    status: Status
    rule: Rule
    reason: str
    source: str
    module: str | None = None
    limit: Limit = Limit.OTHER  # the property of the layer that stands in the way, for the planner


def refused(rule: Rule, reason: str, source: str, module: str | None = None) -> Objection:
    return Objection("refused", rule, reason, source, module)


def wrong(rule: Rule, reason: str, source: str, module: str | None = None) -> Objection:
    return Objection("silently wrong", rule, reason, source, module)


class Profile(ABC):
    """Judges a checkpoint for one target. `layout` is the checkpoint's, or the one that a plan would write."""

    package: ClassVar[str]
    oldest: ClassVar[Version]
    newest: ClassVar[Version]
    fuses: ClassVar[bool] = True  # joins q/k/v, gate/up and experts, which must then be alike
    with_plugin: ClassVar[str | None] = None  # the engine that this one becomes with our plugin, if it takes it
    dense_by_kind: ClassVar[bool] = False  # a kind of module is packed in every layer or in none

    def __init__(self, summary: ModelSummary, target: Target, layout: Layout | None = None) -> None:
        self.summary, self.target, self.model = summary, target, summary.model
        self.layout = (layout or summary.model.layout).name

    @property
    @abstractmethod
    def layouts(self) -> tuple[str, ...]:
        """The layouts that `convert --for` may write, best first."""

    @property
    def output_layouts(self) -> tuple[Layout, ...]:
        """The layouts that `convert --for` may write, best first."""
        return tuple(LAYOUTS[name] for name in self.layouts)

    @abstractmethod
    def cannot_open(self) -> Objection | None:
        """Why it would not get as far as the layers."""

    @abstractmethod
    def check_model(self) -> Iterator[Objection]: ...

    @abstractmethod
    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        """For a layer that is truthfully labelled. The planner asks this about layers that it could write."""

    @abstractmethod
    def kernel(self, name: str, spec: Spec) -> str | None: ...

    @abstractmethod
    def command(self, path: str) -> str:
        """How to serve the checkpoint."""

    @property
    def uniform(self) -> bool:
        """Whether it takes one bit width and group size for the whole model."""
        return self.layout == "awq"

    @property
    def knows_rope_parameters(self) -> bool:
        return True

    @property
    def knows_gptqmodel_names(self) -> bool:
        return False

    def avoids(self, name: str, spec: Spec) -> list[Reason]:
        """Why a plan should not write this layer, although the engine would serve it."""
        return []

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        return roles.is_router(name) or (roles.is_head(name) and self.layout == "awq")

    def declared(self, kind: LikeModules) -> Scheme | None:
        return kind.stored_scheme

    def check_kind(self, kind: LikeModules) -> Iterator[Objection]:
        """Judge a stored layer as its label presents it, and then what the label hides."""
        name, spec, scheme = kind.first.name, kind.first.spec, self.declared(kind)
        if self.must_be_dense(name, spec):
            yield refused(
                ENGINE_CANNOT_LOAD, "it keeps this module dense, and has no place for its tensors", "model code"
            )
        elif scheme is None or (
            roles.is_head(name) and self.layout[:4] == "gptq" and not self.model.quantization.settings.get("lm_head")
        ):
            yield refused(ENGINE_CANNOT_LOAD, "the config tells it that this packed module is dense", "config")
        elif scheme.bits not in (None, spec.bits) or scheme.group_size not in (None, spec.group_size):
            claim = f"{scheme.bits} bits and group size {scheme.group_size}"
            yield refused(
                SCHEME_UNSUPPORTED, f"it takes this module to have {claim}, and fails on the shapes", "config"
            )
        else:
            seen = self.as_labelled(spec, scheme)
            yield from self.check_layer(name, seen)
            yield from self.check_hidden(name, spec, seen)

    def as_labelled(self, spec: Spec, scheme: Scheme) -> Spec:
        if not self.layout.startswith("gptq"):
            return spec
        return spec._replace(
            symmetric=scheme.sym is not False, act_order=bool(scheme.desc_act) and spec.group_size != -1
        )

    def check_hidden(self, name: str, spec: Spec, seen: Spec) -> Iterator[Objection]:
        if spec.act_order and not seen.act_order:
            yield wrong(ACT_ORDER_UNSUPPORTED, "`desc_act` is false, so it ignores a g_idx that is shuffled", "config")
        if seen.symmetric and not spec.symmetric and not self.reads_zeros(name, seen):
            yield wrong(
                SCHEME_UNSUPPORTED, "`sym` is true, so it ignores zero points that are not the midpoint", "config"
            )

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        return not spec.symmetric

    def rank_inputs(self, name: str, spec: Spec) -> float:
        return spec.inputs / self.target.tp if roles.split_of(name) == "row" else spec.inputs

    def cuts_group(self, name: str, spec: Spec) -> bool:
        return 0 < spec.group_size < spec.inputs and self.rank_inputs(name, spec) % spec.group_size != 0

    def cut_group(self, name: str, spec: Spec) -> tuple[Rule, str]:
        """The rule and the reason, for a layer that `cuts_group`."""
        if spec.short_last_group:
            return SCHEME_UNSUPPORTED, f"{spec.inputs} inputs are not whole groups of {spec.group_size}"
        share = f"{self.rank_inputs(name, spec):g} of {spec.inputs} inputs"
        return TP_MISALIGNED, f"each rank gets {share}, which cuts a group of {spec.group_size}"

    def check_heads(self) -> Iterator[Objection]:
        tp, heads, kv_heads = self.target.tp, self.summary.heads, self.summary.kv_heads
        if heads and heads % tp:
            yield refused(TP_MISALIGNED, f"{heads} attention heads do not divide among {tp} ranks", "model code")
        elif kv_heads and kv_heads % tp and tp % kv_heads:
            yield refused(
                TP_MISALIGNED, f"{kv_heads} kv heads neither divide nor repeat among {tp} ranks", "model code"
            )

    def check_common(self) -> Iterator[Objection]:
        summary = self.summary
        if summary.renamed and not self.knows_gptqmodel_names:
            reason = "it does not know the names under which GPTQModel saved this model's MLP"
            yield refused(ENGINE_CANNOT_LOAD, reason, "model code", summary.renamed)
        if summary.needs_rope_parameters and not self.knows_rope_parameters:
            reason = "it predates `rope_parameters`, and falls back to the default rotary settings"
            yield wrong(ENGINE_TOO_OLD, reason, "config reader")
        for served, members in summary.mixed_sets if self.fuses else ():
            reason = f"it joins these modules as {served}, but they differ in bits, group size or packing"
            yield refused(SCHEME_UNSUPPORTED, reason, "weight loader", members[0])

    def lacks_label(self) -> Objection | None:
        if self.model.linears and not self.summary.written_label:
            return refused(
                ENGINE_CANNOT_LOAD, f"it looks for `quantization_config` in {CONFIG}, which has none", "config reader"
            )
        return None

    def unknown_layout(self) -> Objection:
        return refused(ENGINE_CANNOT_LOAD, f"it does not load the {self.layout} layout from disk", "config reader")

    def check_words(self, spec: Spec) -> Iterator[Objection]:
        if spec.word_bits != 32:
            yield refused(
                SCHEME_UNSUPPORTED, f"it reads only int32 words, and these are int{spec.word_bits}", "weight loader"
            )

    def check_float16(self, spec: Spec) -> Iterator[Objection]:
        """For a kernel that computes only in float16."""
        if not spec.scales_fit_fp16:
            yield wrong(
                SCHEME_UNSUPPORTED, "it casts the scales to float16, which they do not survive", "weight loader"
            )
        elif self.model.dtype == BFLOAT16:
            yield Objection("served", DTYPE_MISMATCH, "it runs this bfloat16 model in float16", "kernel")

    def check_unwrapped_zeros(self, spec: Spec, source: str) -> Iterator[Objection]:
        """For a kernel that adds one to each v1 field, with no wrap and no carry."""
        if spec.zero_at_floor:
            yield wrong(SCHEME_UNSUPPORTED, f"it reads a stored zero point of 0 as {1 << spec.bits}", source)

    def tp_flag(self, flag: str) -> str:
        return f" {flag} {self.target.tp}" if self.target.tp > 1 else ""


def exllama_overflow(spec: Spec, rows: int) -> Iterator[Objection]:
    if spec.bits != 8:
        reason = f"its exllama kernel sums in float16 for up to {rows} tokens, where large activations overflow"
        yield Objection("served", FP16_OVERFLOW, reason, "q_gemm.cu")


def quoted(path: str) -> str:
    """As one shell word that no program takes for a flag."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)
