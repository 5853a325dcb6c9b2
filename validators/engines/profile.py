"""What every engine's profile answers, and the behaviour that most engines have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures import roles
from gptqkit.formats.config import CONFIG
from gptqkit.formats.containers.json_file import as_int
from gptqkit.formats.dtypes import BFLOAT16, DType
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.linear import MARLIN_GROUP_SIZES
from gptqkit.formats.kernels.reasons import Reason, SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.awq import AWQ
from gptqkit.formats.layouts.base import Layout
from gptqkit.formats.layouts.quark import field_format
from gptqkit.formats.loader_tensors import applied_activation_scales
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.formats.quantization_unknown import UnknownKey
from gptqkit.validators.engines import towers
from gptqkit.validators.engines.objections import Objection, caution, refused, wrong
from gptqkit.validators.engines.rules import (
    ACT_ORDER_UNSUPPORTED,
    ENGINE_CANNOT_LOAD,
    ENGINE_TOO_OLD,
    SCHEME_UNSUPPORTED,
    TP_MISALIGNED,
)
from gptqkit.validators.engines.summary import LikeModules, ModelSummary
from gptqkit.validators.engines.tables import table_of
from gptqkit.validators.engines.target import Target
from gptqkit.validators.rules.groups import DTYPE_MISMATCH
from gptqkit.validators.rules.quantization_keys import QUANTIZATION_KEY_LOST, unknown_keys_of

# Linear attention never repeats a head across ranks.
_LINEAR_HEAD_COUNTS = ("linear_num_key_heads", "linear_num_value_heads")
KEPT_DENSE = refused(
    ENGINE_CANNOT_LOAD, "the engine needs a dense module where the checkpoint has a packed one", "model code"
)


class Profile(ABC):
    """Judges a checkpoint for one target. `layout` is the checkpoint's, or the one that a plan would write."""

    name: ClassVar[str]  # as --for takes it
    package: ClassVar[str]  # whose table holds its facts, and whose installed version is the default
    port: ClassVar[int | None] = None  # where its OpenAI-compatible server listens, if `command` starts one
    fuses: ClassVar[bool] = True  # joins q/k/v, gate/up and experts, which must then be alike
    with_plugin: ClassVar[str | None] = None  # the engine that this one becomes with our plugin, if it takes it
    applies_activation_scales: ClassVar[bool] = False  # its AWQ loader divides the activation by `mlp.act.scales`
    has_slow_fallback: ClassVar[bool] = False  # a slow kernel takes the group sizes that Marlin does not
    exllama_tokens: ClassVar[int] = 50  # its exllama kernel sums unscaled products for up to so many tokens
    exllama_sums_by_lane: ClassVar[bool] = False  # and keeps a float16 sum for each lane, which rounds in another order
    runs_every_expert: ClassVar[bool] = True  # on that kernel, each expert runs on every token and is then masked

    def __init__(self, summary: ModelSummary, target: Target, layout: Layout | None = None) -> None:
        self.summary = summary
        self.model = summary.model
        self.target = target
        self.layout = layout or summary.model.layout
        self.is_plan = layout is not None  # so the config that the engine will read is not written yet
        self.release = table_of(self.package).nearest(target.version)

    # What each engine states

    @property
    @abstractmethod
    def output_layouts(self) -> tuple[Layout, ...]:
        """The layouts that `convert --for` may write, best first."""

    @abstractmethod
    def cannot_open(self) -> Objection | None:
        """Why it would not get as far as the layers."""

    @abstractmethod
    def check_model(self) -> Iterator[Objection]:
        """Judge what concerns more than one module."""

    @abstractmethod
    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        """Judge a layer that the config describes truly. The planner asks this about layers that it could write."""

    @abstractmethod
    def kernel(self, name: str, spec: Spec) -> Kernel | None:
        """The kernel that would run this layer."""

    @abstractmethod
    def command(self, path: str) -> str:
        """How to serve the checkpoint."""

    # What an engine may state differently

    @property
    def title(self) -> str:
        """The engine's name, as the subject of a reason."""
        return self.name

    @property
    def uniform(self) -> bool:
        """Whether it takes one bit width and group size for the whole model."""
        return self.layout is AWQ

    @property
    def dense_by_kind(self) -> bool:
        """Whether a kind of module must be packed in every layer or in none."""
        return False

    @property
    def knows_rope_parameters(self) -> bool:
        """Whether it reads `rope_parameters`, the rotary settings as transformers 5 writes them."""
        return True

    @property
    def transformers_versions(self) -> SpecifierSet | None:
        """The releases of transformers with which it may read the config and the tokenizer. None if it uses none."""
        return None

    @property
    def has_own_config(self) -> bool:
        """Whether it reads this model's config with a class of its own, in place of transformers'."""
        return False

    @property
    def knows_gptqmodel_names(self) -> bool:
        """Whether it finds this model's MLP under the names that GPTQModel saves."""
        return False

    def makes(self, fusion: roles.Fusion) -> bool:
        """Whether it is known to make this kind of fused layer."""
        return self.fuses and fusion is roles.Fusion.COMMON

    def joins(self, module: str) -> bool:
        """Whether it builds the module as part of a fused layer."""
        served = self.summary.served_name(module)
        return served != module and self.makes(roles.fusion_of(served))

    def splits_outputs(self, module: str) -> bool:
        """Whether each rank gets a share of the module's outputs."""
        return self.split_of(module) == "column" or roles.is_head_gate(module)

    @property
    def float_type(self) -> DType:
        """The float type in which it runs the model, when started with the printed command."""
        return self.model.dtype

    def applies(self, key: UnknownKey) -> bool:
        """Whether its loader is known to act on this quantization key as the producer meant."""
        return False

    def avoids(self, name: str, spec: Spec) -> list[Reason]:
        """Why a plan should not write this layer, although the engine would serve it."""
        # Another format only to reach a slow fallback kernel is a worse rescue than finer groups.
        if not self.has_slow_fallback or self.layout is self.model.layout:
            return []
        return SpecCheck(spec).group_size(*MARLIN_GROUP_SIZES).reasons

    def must_be_dense(self, name: str, spec: Spec) -> bool:
        """Whether it has no packed form of this module."""
        if self.objection_to_packing(name):
            return True
        return roles.is_router(name) or (roles.is_head(name) and self.layout is AWQ)

    def objection_to_packing(self, name: str) -> Objection | None:
        """What its model code does wrong with this module in the layout, and right if the module is dense."""
        return None

    def declared(self, modules: LikeModules) -> Scheme | None:
        """The settings that it reads from the config for these modules. None if it takes them to be dense."""
        return modules.stored_scheme

    def as_declared(self, spec: Spec, scheme: Scheme) -> Spec:
        """The layer that it believes it has. Only GPTQ's tensors leave symmetry and order to the config."""
        if not self.layout.is_gptq:
            return spec
        act_order = bool(scheme.desc_act) and spec.group_size != -1
        return spec._replace(symmetric=scheme.sym is not False, act_order=act_order)

    def reads_zeros(self, name: str, spec: Spec) -> bool:
        """Whether it reads the stored zero points of a layer that it believes to have this spec."""
        return not spec.symmetric

    def check_modules(self, modules: LikeModules) -> Iterator[Objection]:
        """Judge stored modules as the config presents them, and then what the config hides."""
        name = modules.first.name
        spec = modules.first.spec
        scheme = self.declared(modules)
        if self.must_be_dense(name, spec):
            yield self.objection_to_packing(name) or KEPT_DENSE
        elif scheme is None or self._is_undeclared_head(name):
            yield declared_dense(self.title, "config")
        elif scheme.bits not in (None, spec.bits) or scheme.group_size not in (None, spec.group_size):
            yield declared_otherwise(self.title, scheme, spec, "config")
        else:
            believed = self.as_declared(spec, scheme)
            yield from self.check_layer(name, believed)
            yield from self._check_hidden(name, spec, believed)

    def _is_undeclared_head(self, name: str) -> bool:
        return roles.is_head(name) and self.layout.is_gptq and not self.model.quantization.settings.get("lm_head")

    def _check_hidden(self, name: str, stored: Spec, believed: Spec) -> Iterator[Objection]:
        """Find the stored values that the config makes it ignore."""
        if stored.act_order and not believed.act_order:
            reason = f"the rows are in act-order, but `desc_act` is false, so {self.title} ignores g_idx"
            yield wrong(ACT_ORDER_UNSUPPORTED, reason, "config")
        if believed.symmetric and not stored.symmetric and not self.reads_zeros(name, believed):
            reason = f"the zero points are asymmetric, but `sym` is true, so {self.title} ignores them"
            yield wrong(SCHEME_UNSUPPORTED, reason, "config")

    def check_quantization_keys(self) -> Iterator[Objection]:
        """Find the quantization keys that it would pass over, and AWQ's tensors that it would not apply."""
        for key in unknown_keys_of(self.model):
            if not self.applies(key):
                yield self.objection_to_key(key)
        if self.layout is AWQ and not field_format(self.model.quantization).is_standard:
            reason = f"{self.title} reads Quark's fields as plain AWQ, whatever `pack_method` and `zero_point` say"
            yield wrong(SCHEME_UNSUPPORTED, reason, "config reader")
        if not self.applies_activation_scales:
            for name in applied_activation_scales(self.model).values():
                yield self.objection_to_activation_scales(name)

    def objection_to_activation_scales(self, name: str) -> Objection:
        """What comes of AWQ's activation scales. If a loader passed over them, the answers would be wrong."""
        reason = f"{self.title} has no place for AWQ's activation scales"
        return refused(ENGINE_CANNOT_LOAD, reason, "model code", name).unseen_by_load()

    def objection_to_key(self, key: UnknownKey) -> Objection:
        """What comes of a key that it does not apply."""
        reason = f"{self.title} is not known to apply the quantization key `{key.name}`, which may change the answers"
        return wrong(QUANTIZATION_KEY_LOST, reason, "config reader")

    # Tensor parallelism

    def split_of(self, module: str) -> roles.Split:
        """How the target's ranks divide the module."""
        if self.target.expert_parallel and roles.expert_of(module):
            return "none"
        return towers.merger_split(module) or roles.split_of(module)

    def rank_inputs(self, name: str, spec: Spec) -> float:
        """A module's inputs on one rank. It is a fraction where they do not divide."""
        if self.split_of(name) == "row":
            return spec.inputs / self.target.tp
        return spec.inputs

    def rank_outputs(self, name: str, spec: Spec) -> float:
        """A module's outputs on one rank. It is a fraction where they do not divide."""
        tp = self.target.tp
        if not self.splits_outputs(name):
            return spec.outputs
        if roles.leaf(name) in ("k_proj", "v_proj") and not towers.is_in_tower(name):
            # With fewer kv heads than ranks, each rank has a copy of one.
            return spec.outputs / min(tp, self.model.config.text.kv_heads or tp)
        return spec.outputs / tp

    def fused_rank_outputs(self, name: str, spec: Spec) -> float:
        """The outputs on one rank of the layer that this module is part of."""
        own = self.rank_outputs(name, spec)
        if not self.joins(name):
            return own
        fused = roles.fused_name(name)
        if roles.leaf(fused) == "gate_up_proj":
            return 2 * own
        total = own
        for member in self.summary.fused_layers.get(fused, ()):
            if member != name and member in self.model.linears:
                total += self.rank_outputs(member, self.model.linears[member].spec)
        return total

    def cuts_group(self, name: str, spec: Spec) -> bool:
        """Whether a rank's inputs end inside one of several groups."""
        return 0 < spec.group_size < spec.inputs and self.rank_inputs(name, spec) % spec.group_size != 0

    def refuse_partial_group(self, name: str, spec: Spec, source: str) -> Objection | None:
        """The refusal of a layer whose last group is short, or whose groups the ranks cut."""
        if spec.short_last_group:
            reason = f"a layer's {spec.inputs} inputs are not whole groups of {spec.group_size}"
            return refused(SCHEME_UNSUPPORTED, reason, source)
        if self.cuts_group(name, spec):
            share = f"{self.rank_inputs(name, spec):g} of a layer's {spec.inputs} inputs"
            return refused(TP_MISALIGNED, f"each rank gets {share}, which cuts a group of {spec.group_size}", source)
        return None

    def check_heads(self) -> Iterator[Objection]:
        """Require that the attention heads can be shared among the ranks."""
        tp = self.target.tp
        heads = self.model.config.text.heads
        kv_heads = self.model.config.text.kv_heads
        if heads and heads % tp:
            yield refused(TP_MISALIGNED, f"{heads} attention heads do not divide among {tp} ranks", "model code")
        elif kv_heads and kv_heads % tp and tp % kv_heads:
            reason = f"{kv_heads} key-value heads can be neither divided nor repeated evenly among {tp} ranks"
            yield refused(TP_MISALIGNED, reason, "model code")
        for key in _LINEAR_HEAD_COUNTS:
            count = as_int(self.model.config.text.effective.get(key))
            if count and count % tp:
                yield refused(TP_MISALIGNED, f"{count} heads (`{key}`) do not divide among {tp} ranks", "model code")

    def tp_flag(self, flag: str) -> str:
        """The end of a command that sets the TP size, if one is needed."""
        return f" {flag} {self.target.tp}" if self.target.tp > 1 else ""

    # Checks that profiles call

    def check_common(self) -> Iterator[Objection]:
        """Judge the modules' names, the rotary settings and the fused layers."""
        summary = self.summary
        if summary.renamed and not self.knows_gptqmodel_names:
            reason = f"{self.title} does not know the names under which GPTQModel saved the model's MLP"
            yield refused(ENGINE_CANNOT_LOAD, reason, "model code", summary.renamed)
        if summary.needs_rope_parameters and not self.knows_rope_parameters:
            reason = f"{self.title} does not read the config's `rope_parameters`, and uses the default rotary settings"
            yield wrong(ENGINE_TOO_OLD, reason, "config reader")
        for served, members in summary.mixed_layers.items():
            if self.makes(roles.fusion_of(served)):
                reason = f"{self.title} joins modules into {served}, but they differ in bits, group size or packing"
                yield refused(SCHEME_UNSUPPORTED, reason, "weight loader", members[0])

    def disagreeing_orders(self) -> list[str]:
        """The modules whose g_idx differs from that of another which it joins them with."""
        return [linear.name for linear in self.summary.disagreeing_orders if self.joins(linear.name)]

    def lacks_quantization_config(self) -> Objection | None:
        """The refusal of packed modules that config.json says nothing about."""
        if self.model.linears and not self.summary.written_settings:
            reason = f"{self.title} looks for `quantization_config` in {CONFIG}, which has none"
            return refused(ENGINE_CANNOT_LOAD, reason, "config reader")
        return None

    def unknown_layout(self) -> Objection:
        reason = f"{self.title} does not load checkpoints in the {self.layout.name} layout"
        return refused(ENGINE_CANNOT_LOAD, reason, "config reader")

    def check_float16(self, spec: Spec) -> Iterator[Objection]:
        """For a kernel that computes only in float16."""
        if not spec.scales_fit_fp16:
            reason = f"{self.title} casts the scales to float16, which cannot hold some of them"
            yield wrong(SCHEME_UNSUPPORTED, reason, "weight loader")
        elif self.model.dtype == BFLOAT16:
            yield caution(DTYPE_MISMATCH, "the model is in bfloat16, but the kernel runs in float16", "kernel")


def declared_dense(engine: str, source: str) -> Objection:
    """The refusal of a packed module that the config leaves out."""
    reason = f"the config tells {engine} that the module is dense, but the tensors are packed"
    return refused(ENGINE_CANNOT_LOAD, reason, source)


def declared_otherwise(engine: str, scheme: Scheme, spec: Spec, source: str) -> Objection:
    """The refusal of a module whose bits or groups are not those that the engine reads from the config."""
    declared = []
    stored = []
    if scheme.bits not in (None, spec.bits):
        declared.append(f"{scheme.bits} bits")
        stored.append(f"{spec.bits} bits")
    if scheme.group_size not in (None, spec.group_size):
        declared.append(f"group size {scheme.group_size}")
        stored.append(f"group size {spec.group_size}")
    reason = f"{engine} reads {' and '.join(declared)} from the config, but the tensors have {' and '.join(stored)}"
    return refused(SCHEME_UNSUPPORTED, reason, source)
