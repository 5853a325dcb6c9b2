"""transformers' quantizers for packed integers.

Each was run on a CPU in transformers 5.25: optimum 2.3, GPTQModel 7.7, auto-round 0.16, compressed-tensors 0.20.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property

from packaging.specifiers import SpecifierSet

from gptqkit.formats.architectures import roles
from gptqkit.formats.fragments import NameParts
from gptqkit.formats.kernels.kernel import Kernel
from gptqkit.formats.kernels.reasons import SpecCheck
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts.dialects import declared_format
from gptqkit.formats.layouts.gptq import GPTQ, GPTQ_V2
from gptqkit.formats.layouts.packed_embedding import is_embedding
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.compressed_tensors_parser import check_config_groups
from gptqkit.validators.engines.drafts import is_draft
from gptqkit.validators.engines.objections import (
    Objection,
    check_words,
    has_all_ones_zeros,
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
)
from gptqkit.validators.engines.summary import LikeModules
from gptqkit.validators.engines.towers import begins_with_tower
from gptqkit.validators.engines.transformers.quantizer import Quantizer

_GPTQMODEL_GROUP_SIZES = (-1, 16, 32, 64, 128, 256, 512, 1024)
# The stacks of layers that optimum finds for itself (gptq/constants.py).
_KNOWN_STACKS = (
    *("transformer.h.", "model.decoder.layers.", "gpt_neox.layers.", "model.layers."),
    *("model.language_model.layers.", "h.", "decoder.layers.", "layers."),
)
# From 4.52, this stored name becomes model.language_model.layers, except in Llama 4.
_RENAMED_STACK = "language_model.model.layers."
_WILDCARDS = frozenset("*?[")


class Optimum(Quantizer):
    """`gptq`: optimum chooses the modules, and GPTQModel has their kernels. It passes no `dynamic` rule on."""

    packages = "optimum and gptqmodel"
    source = "optimum's quantizer.py"
    kernel = Kernel.GPTQMODEL

    @cached_property
    def stacks(self) -> tuple[str, ...]:
        """How the stored names of the modules that it may replace begin."""
        stacks = [*_KNOWN_STACKS, *names_in(self.quantization.settings.get("block_name_to_quantize"))]
        if self.target.since("4.52") and not self.runs_remote_code and self.model.model_type != "llama4":
            stacks.append(_RENAMED_STACK)
        return tuple(stacks)

    @property
    def finds_layers(self) -> bool:
        return any(linear.name.startswith(self.stacks) for linear in self.summary.samples)

    @property
    def can_be_told_the_modules(self) -> bool:
        """Whether a GPTQ label can make it replace just the packed modules."""
        if not any(name.startswith(self.stacks) for name in self.summary.dense_modules):
            return self.finds_layers
        return self.finds_layers and "modules_in_block_to_quantize" in GPTQ.quantization_config(self.model)

    def replaces(self, module: str) -> bool:
        return module.startswith(self.stacks) and (not self._listed or _ends_with_one_of(module, self._listed))

    @cached_property
    def _listed(self) -> set[str]:
        return set(names_in(self.summary.written_settings.get("modules_in_block_to_quantize")))

    def has_no_form_for(self, module: str) -> bool:
        is_beside_decoder = not module.startswith(self.stacks) and self.finds_layers
        return is_beside_decoder or super().has_no_form_for(module)

    def declared(self, modules: LikeModules) -> Scheme | None:
        return self.quantization.base

    def check_model(self) -> Iterator[Objection]:
        if not self.finds_layers:
            reason = "optimum does not find the model's layers, and the config has no `block_name_to_quantize`"
            yield refused(ENGINE_CANNOT_LOAD, reason, "optimum's utils.py")
        yield from _check_zero_format(self)
        # A plan's modules still point at the source's tensors, and every GPTQ output has g_idx.
        if self.target.since("5") and not self.quantization.written_by_us:
            for linear in self.summary.samples:
                if linear.places("g_idx") is None:
                    reason = "the checkpoint has no g_idx, and transformers leaves that tensor uninitialised"
                    yield wrong(ENGINE_DEFECT, reason, "modeling_utils.py", linear.name)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from check_words(spec)
        check = SpecCheck(spec).group_size(*_GPTQMODEL_GROUP_SIZES)
        yield from refused_for(check.reasons, "GPTQModel's kernels, which transformers runs", "qlinear/torch.py")
        zero_rule = "wrap" if spec.bits == 3 else "carry"
        if self.layout is GPTQ and has_all_ones_zeros(spec) and self.model.zero_rule != zero_rule:
            reason = f"GPTQModel reads all-ones zero points by the rule `{zero_rule}`, which is not the checkpoint's"
            yield wrong(SCHEME_UNSUPPORTED, reason, "utils/model.py")


class Awq(Quantizer):
    """`awq`: every linear module but the head is packed, unless `modules_to_not_convert` names it."""

    packages = "gptqmodel, or autoawq before transformers 5"
    source = "integrations/awq.py"
    kernel = Kernel.GPTQMODEL

    def replaces(self, module: str) -> bool:
        if roles.is_head(module):
            return False
        if not self.target.since("5"):
            return not self._left_out.matches(module)
        # Version 5 matches the start or the end of the name in memory, and no longer any part of it.
        name = module if self.runs_remote_code else _name_in_memory(module)
        entries = [*self._left_out.found_in(f"{name}."), *self._patterns]
        return not any(_starts_with_entry(name, entry) or name.endswith(entry) for entry in entries)

    @cached_property
    def _left_out(self) -> NameParts:
        return NameParts(names_in(self.summary.written_settings.get("modules_to_not_convert")))

    @cached_property
    def _patterns(self) -> list[str]:
        """The entries that may match a name without being part of it."""
        return [entry for entry in self._left_out.entries if not _WILDCARDS.isdisjoint(entry)]

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        check = SpecCheck(spec).bits(4).whole_groups()
        yield from refused_for(check.reasons, "transformers' AWQ kernels", "qlinear/torch_awq.py")


class AutoRound(Quantizer):
    """`auto-round`: it follows `extra_config`, and takes a model's stacked experts apart."""

    packages = "auto-round"
    source = "auto-round's convert_model.py"
    kernel = None

    def replaces(self, module: str) -> bool:
        if roles.is_head(module):
            return self.quantization.head_is_in_extra_config
        is_declared = self.quantization.listed(module) is not False and self.quantization.scheme(module) is not None
        return is_declared and (module in self.model.linears or self._is_beside_packed(module))

    def _is_beside_packed(self, module: str) -> bool:
        """Whether the module is in a stack of layers that has packed ones."""
        stack, star, _ = roles.wildcard(module).partition("*")
        return bool(star) and any(linear.name.startswith(stack) for linear in self.summary.samples)

    def has_no_form_for(self, module: str) -> bool:
        return is_embedding(module)

    def check_model(self) -> Iterator[Objection]:
        yield from _check_zero_format(self)
        if self.quantization.base.desc_act and not self.quantization.static_groups:
            yield refused(ACT_ORDER_UNSUPPORTED, "auto-round has no act-order (`desc_act`)", self.source)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        yield from check_words(spec)
        if spec.act_order:
            yield wrong(ACT_ORDER_UNSUPPORTED, "auto-round never reads g_idx", self.source)
        if self.layout is GPTQ and has_all_ones_zeros(spec):
            yield unknown("gptqkit does not know how auto-round's kernels read all-ones zero points", self.source)
        if self.target.since("5") and roles.expert_of(name) and roles.leaf(name) == "w1" and not self.runs_remote_code:
            yield unknown("gptqkit does not know whether auto-round finds experts named w1, w2 and w3", self.source)


class CompressedTensors(Quantizer):
    """`compressed-tensors`: it follows the config groups. From 5.13, it dequantizes experts into their stacks."""

    packages = "compressed-tensors"
    source = "quantizer_compressed_tensors.py"
    kernel = Kernel.COMPRESSED_TENSORS

    def replaces(self, module: str) -> bool:
        """A dense module may be ignored under its stored name or under the one that it has in memory."""
        names = [module] if module in self.model.linears else [module, _name_in_memory(module)]
        return all(self.quantization.scheme(name) is not None for name in names)

    def has_no_form_for(self, module: str) -> bool:
        return self.loses_expert(module)

    def loses_expert(self, module: str) -> bool:
        if self.model.decoder_type == "llama4_text":
            return False  # quantizers/base.py gives it a module for each expert
        if self.target.since("5.13") and self.model.config.decoder_family.naming.stacking is None:
            return False
        return super().loses_expert(module)

    def check_model(self) -> Iterator[Objection]:
        """transformers allows any release of compressed-tensors, but version 5 is installed beside a recent one."""
        versions = SpecifierSet(">=0.19" if self.target.since("5") else ">=0.9")
        yield from check_config_groups(self.summary.written_settings, versions)
        if self.target.since("5.13") and not self.runs_remote_code and self.model.decoder_type != "llama4_text":
            for name in self.summary.dense_modules:
                if roles.expert_of(name) and not is_draft(self.model, name):
                    reason = "transformers expects all compressed-tensors experts to be packed, but some are dense"
                    yield refused(ENGINE_CANNOT_LOAD, reason, self.source, name)

    def check_layer(self, name: str, spec: Spec) -> Iterator[Objection]:
        if spec.act_order and self.is_plan:
            yield refused(ACT_ORDER_UNSUPPORTED, "compressed-tensors 0.19 removed `actorder: group`", "quant_args.py")
        if is_embedding(name):
            yield unknown("gptqkit does not know whether compressed-tensors fills a packed embedding", self.source)
        if spec.symmetric:
            return
        if self.target.since("5.23"):
            reason = "transformers rejects packed zero points, since compressed-tensors 0.20 gives them another shape"
            yield refused(SCHEME_UNSUPPORTED, reason, "core_model_loading.py")
        elif self.target.since("5.13") and roles.expert_of(name) and not self.runs_remote_code:
            yield refused(SCHEME_UNSUPPORTED, "transformers drops the experts' zero points", self.source)


def _name_in_memory(module: str) -> str:
    """Version 5 keeps a multimodal model's tower and decoder under `model`, and its head beside that."""
    if roles.is_head(module):
        return roles.leaf(module)
    if begins_with_tower(module):
        return f"model.{module.removeprefix('model.')}"
    return module.replace(_RENAMED_STACK, "model.language_model.layers.", 1)


def _ends_with_one_of(name: str, endings: set[str]) -> bool:
    return any(name[start:] in endings for start in range(len(name) + 1))


def _starts_with_entry(name: str, entry: str) -> bool:
    """Entries are patterns, of which only `.*` is in use."""
    start = entry.replace(".*", "*").removesuffix(".") + "."
    if _WILDCARDS.isdisjoint(start):  # spares compiling an entry for each module
        return f"{name}.".startswith(start)
    return fnmatchcase(f"{name}.", f"{start}*")


def _check_zero_format(quantizer: Quantizer) -> Iterator[Objection]:
    stored_v2 = quantizer.layout is GPTQ_V2
    declared_v2 = declared_format(quantizer.quantization).format == "gptq_v2"
    if stored_v2 != declared_v2:
        yield misread_zero_format("transformers, going by the config,", quantizer.source, stored_v2=stored_v2)
