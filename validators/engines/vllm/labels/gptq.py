"""GPTQ's `dynamic`, `modules_in_block_to_quantize` and `lm_head` in vLLM."""

from collections.abc import Iterator
from functools import cached_property

from gptqkit.formats.containers.json_file import as_object
from gptqkit.formats.fragments import NameParts, endings
from gptqkit.formats.layer import ONE_GROUP
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.objections import Objection, refused
from gptqkit.validators.engines.rules import ACT_ORDER_UNSUPPORTED
from gptqkit.validators.engines.vllm.labels.label import Label, agreed
from gptqkit.validators.engines.vllm.names import BuiltLayer, Kind

_WITHIN_EXPERTS = ".experts."


class GptqLabel(Label):
    """The first rule that matches a layer's own name decides. The module list is renamed, and the rules are not."""

    source = "gptq_utils.py"

    def scheme(self, layer: BuiltLayer) -> Scheme | None:
        if layer.kind is Kind.EXPERTS:
            return self._scheme_of_experts(layer.name)
        if layer.kind is Kind.EMBEDDING:
            return None
        if layer.kind is Kind.HEAD and not self.settings.get("lm_head"):
            return None
        if not self._is_listed(layer):
            return None
        return self._by_rules(layer.name) if self.since("0.7.3") else self.quantization.base

    def check_settings(self) -> Iterator[Objection]:
        base = self.quantization.base
        if not self.since("0.30") or (base.desc_act and base.group_size != ONE_GROUP):
            return  # the top-level flag is judged with the layers
        for key, overrides in as_object(self.written.get("dynamic")).items():
            scheme = base.overridden(as_object(overrides))
            if not key.startswith("-:") and scheme.desc_act and scheme.group_size != ONE_GROUP:
                reason = "vLLM rejects a `dynamic` rule with `desc_act`, even one that matches no module"
                yield refused(ACT_ORDER_UNSUPPORTED, reason, self.source)
                return

    def _by_rules(self, name: str) -> Scheme | None:
        rule = self.quantization.dynamic_rule(name, exclusions_first=False)
        return rule.scheme if rule else self.quantization.base

    def _scheme_of_experts(self, block: str) -> Scheme | None:
        if not self.since("0.9.2"):
            return self.quantization.base
        if self.since("0.35") and not self._lists_experts(block):
            return None
        return self._by_rules(block)

    def _is_listed(self, layer: BuiltLayer) -> bool:
        if not self.since("0.11"):
            return True
        if not self._entries:
            return self.since("0.32")  # until then, an empty list meant that nothing is packed
        return agreed(self._listed_linears.matches(part) for part in layer.parts)

    def _lists_experts(self, block: str) -> bool:
        """A list that names no experts at all leaves them all packed."""
        listed = self._listed_blocks
        return not listed or not listed.isdisjoint(endings(block))

    @cached_property
    def _entries(self) -> list[str]:
        """The module list. Without one, it takes the packed modules from the headers."""
        if stated := names_in(self.settings.get("modules_in_block_to_quantize")):
            return stated
        return list(self.model.linears) if self.has_headers else []

    @cached_property
    def _listed_linears(self) -> NameParts:
        return NameParts(self.names.of_entry(entry) for entry in self._entries if _WITHIN_EXPERTS not in entry)

    @cached_property
    def _listed_blocks(self) -> set[str]:
        """The blocks of experts that the list names, itself or by one of its modules."""
        parents = {entry.partition(_WITHIN_EXPERTS)[0] for entry in self._entries if _WITHIN_EXPERTS in entry}
        blocks = {f"{parent}.experts" for parent in parents}
        blocks.update(entry for entry in self._entries if f".{entry}".endswith(".experts"))
        return {self.names.of_entry(block) for block in blocks}
