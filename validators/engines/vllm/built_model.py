"""Compare every stored module, packed or dense, with the layer that vLLM builds for it."""

from collections.abc import Callable
from typing import NamedTuple

from gptqkit.formats.architectures import roles
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.layouts.dense_modules import dense_expert_blocks, dense_heads, dense_linears, dense_routers
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.layouts.rules import LAYOUT_CAVEAT
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.quantization_auto_round import METHODS as AUTO_ROUND_METHODS
from gptqkit.formats.quantization_schemes import Scheme
from gptqkit.validators.engines.objections import Objection, caution, refused, unknown
from gptqkit.validators.engines.profile import declared_dense, declared_otherwise
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.summary import ModelSummary
from gptqkit.validators.engines.target import Target
from gptqkit.validators.engines.vllm.labels.auto_round import AutoRoundLabel
from gptqkit.validators.engines.vllm.labels.awq import AwqLabel
from gptqkit.validators.engines.vllm.labels.compressed_tensors import CompressedTensorsLabel
from gptqkit.validators.engines.vllm.labels.gptq import GptqLabel
from gptqkit.validators.engines.vllm.labels.label import Label, UnbuildableError
from gptqkit.validators.engines.vllm.names import Kind, possible_names
from gptqkit.validators.engines.vllm.packable import Packable, is_in_draft
from gptqkit.validators.rules.module_lists import MODULE_UNLISTED

_LABELS: dict[QuantMethod, type[Label]] = {
    QuantMethod.GPTQ: GptqLabel,
    QuantMethod.AWQ: AwqLabel,
    QuantMethod.COMPRESSED_TENSORS: CompressedTensorsLabel,
}


class _Outcome(NamedTuple):
    """What a label makes of one layer."""

    scheme: Scheme | None
    objections: list[Objection]


class BuiltModel:
    """The layers that a release builds from a checkpoint's label. Neither the GPU nor the TP size changes them."""

    def __init__(self, summary: ModelSummary, target: Target, joins: Callable[[str], bool]) -> None:
        """`joins` tells whether the release builds a module as part of a fused layer."""
        model = summary.model
        self._summary = summary
        self._model = model
        self._joins = joins
        self._packable = Packable(model, target, model.layout.method)
        self._packed_wildcards = {roles.wildcard(linear.name) for linear in summary.samples}
        label_class = _label_class(model)
        self._labels = [label_class(model, target, names) for names in possible_names(model, target)]
        self._schemes: dict[str, Scheme | None] = {}
        self.objections = list(self._labels[0].check_settings())
        for served, members in self._stored_layers().items():
            outcome = self._judge(served, members)
            self._schemes[served] = outcome.scheme
            self.objections += outcome.objections

    def scheme(self, module: str) -> Scheme | None:
        """The settings with which a packed module is built. None if they do not fit it, which is an objection."""
        return self._schemes.get(self._served_name(module))

    def _served_name(self, module: str) -> str:
        return self._summary.served_name(module) if self._joins(module) else module

    def _stored_layers(self) -> dict[str, list[str]]:
        """The stored modules behind each layer. For a block of experts, the first stands for all."""
        model = self._model
        layers: dict[str, list[str]] = {block: [block] for block in dense_expert_blocks(model)}
        for module in (*model.linears, *dense_linears(model), *dense_routers(model), *dense_heads(model)):
            if block := roles.block_of_expert(module):
                layers.setdefault(block, [module])
            else:
                layers.setdefault(self._served_name(module), []).append(module)
        return layers

    def _judge(self, served: str, members: list[str]) -> _Outcome:
        first = members[0]
        if served in self._summary.mixed_layers:
            return _Outcome(None, [])  # refused whatever the label says
        if is_in_draft(self._model, first):
            outcome = self._compare(self._labels[0], served, members)
            refusals = [objection for objection in outcome.objections if objection.stops_serving]
            return outcome._replace(objections=[self._for_drafter(objection) for objection in refusals])
        if self._labels[0].names.passes_over(first):
            return _Outcome(None, [])
        likely, *others = [self._compare(label, served, members) for label in self._labels]
        if any(bool(other.objections) != bool(likely.objections) for other in others):
            reason = "whether the config matches the module depends on a renaming in vLLM that only a dry load shows"
            return _Outcome(None, [unknown(reason, "model code", first)])
        return likely

    def _compare(self, label: Label, served: str, members: list[str]) -> _Outcome:
        """Build a layer from the label, and compare it with its stored modules, which are alike."""
        first = members[0]
        linear = self._model.linears.get(first)
        takes_label = self._packable.takes_label(first)
        if takes_label is False:
            return _Outcome(None, [])  # a packed one is refused with the modules that must be dense
        try:
            scheme = label.scheme(label.names.layer(served, members, _kind_of(served, first)))
            misfit = _misfit(linear, scheme, label.source)
        except UnbuildableError as error:
            scheme = None
            misfit = refused(ENGINE_CANNOT_LOAD, str(error), label.source)
        if misfit is None:
            return _Outcome(scheme, [])
        if takes_label is None and roles.wildcard(first) not in self._packed_wildcards:
            reason = "the config does not exclude a dense module, and only a dry load shows whether vLLM minds"
            return _Outcome(None, [unknown(reason, "model code", first)])
        return _Outcome(None, [misfit._replace(module=member) for member in members])

    def _for_drafter(self, refusal: Objection) -> Objection:
        """The model is served all the same, since it leaves its draft layers unread."""
        rule = LAYOUT_CAVEAT if refusal.module in self._model.linears else MODULE_UNLISTED
        reason = f"the draft model for speculative decoding fails, since {refusal.reason}"
        return caution(rule, reason, refusal.source)._replace(module=refusal.module)


def _misfit(linear: Linear | None, scheme: Scheme | None, source: str) -> Objection | None:
    """Why a module does not load into a layer that is built with this scheme. `linear` is None for a dense one."""
    if linear is None:
        reason = "the config does not exclude a dense module by vLLM's name, so vLLM expects packed tensors"
        return refused(ENGINE_CANNOT_LOAD, reason, source) if scheme else None
    if scheme is None:
        return declared_dense("vLLM", source)
    if scheme.bits in (None, linear.spec.bits) and scheme.group_size in (None, linear.spec.group_size):
        return None
    return declared_otherwise("vLLM", scheme, linear.spec, source)


def has_label(model: Model) -> bool:
    """Whether the checkpoint is in a layout whose label singles modules out."""
    return model.layout.method in _LABELS


def _label_class(model: Model) -> type[Label]:
    if model.quantization.method in AUTO_ROUND_METHODS:
        return AutoRoundLabel
    return _LABELS[model.layout.method]


def _kind_of(served: str, module: str) -> Kind:
    if roles.leaf(served) == "experts":
        return Kind.EXPERTS
    if roles.is_head(module):
        return Kind.HEAD
    if is_embedding(module):
        return Kind.EMBEDDING
    return Kind.LINEAR
