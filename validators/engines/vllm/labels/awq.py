"""AWQ's `modules_to_not_convert` in vLLM."""

from functools import cached_property

from gptqkit.formats.fragments import NameParts
from gptqkit.formats.quantization_schemes import Scheme, names_in
from gptqkit.validators.engines.vllm.labels.label import Label, agreed
from gptqkit.validators.engines.vllm.names import BuiltLayer, Kind


class AwqLabel(Label):
    """A layer is packed unless an entry of the list is part of its name."""

    source = "auto_awq.py"

    def scheme(self, layer: BuiltLayer) -> Scheme | None:
        if layer.kind is Kind.EMBEDDING:
            return None
        if layer.kind is Kind.HEAD and not self.settings.get("lm_head"):
            return None
        if self._is_skipped(layer):
            return None
        return self.quantization.base

    def _is_skipped(self, layer: BuiltLayer) -> bool:
        if not self.since("0.6.4"):
            return False
        by_own_name = self._skipped.matches(layer.name)
        if layer.kind is Kind.EXPERTS:
            return by_own_name and self.since("0.10.1")
        if not self.since("0.11.1"):
            return by_own_name
        if by_own_name and self.since("0.24"):
            return True
        return agreed(self._skipped.matches(part) for part in layer.parts)

    @cached_property
    def _skipped(self) -> NameParts:
        entries = names_in(self.settings.get("modules_to_not_convert"))
        if not self.since("0.11.1"):
            return NameParts(entries)
        return NameParts(map(self.names.of_entry, entries or self._inferred_entries()))

    def _inferred_entries(self) -> list[str]:
        """Whatever holds only floats. The holder of a bare parameter, such as `A_log`, takes its projections along."""
        if not self.has_headers:
            return []
        holders = {name.rsplit(".", 1)[0] for name in self.model.tensors}
        return [holder for holder in holders if holder not in self.model.linears]
