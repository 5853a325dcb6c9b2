"""compressed-tensors' `targets` and `ignore` in vLLM."""

from collections.abc import Sequence
from functools import cached_property

from gptqkit.formats.config import CONFIG
from gptqkit.formats.patterns import Patterns
from gptqkit.formats.quantization_schemes import PATTERN_TARGET, Scheme, names_in, schemes_by_target
from gptqkit.validators.engines.vllm.labels.label import Label, UnbuildableError, agreed
from gptqkit.validators.engines.vllm.names import EXPERT_PROJECTIONS, BuiltLayer, Kind

_EVERY_LINEAR = "Linear"
# A target that is part of the name of a layer's class takes that layer. Experts count as linear.
_CLASS_NAMES = {
    Kind.LINEAR: "LinearBase",
    Kind.EXPERTS: "Linear FusedMoE RoutedExperts",
    Kind.HEAD: "ParallelLMHead",
    Kind.EMBEDDING: "VocabParallelEmbedding",
}
# The first release that applies the label to a layer of this kind.
_FIRST_RELEASE = {Kind.HEAD: "0.20", Kind.EMBEDDING: "0.23"}


class _Targets:
    """An ordered list of whole names and patterns."""

    def __init__(self, targets: Sequence[str]) -> None:
        self._by_class = {
            kind: next((target for target in targets if target in class_names), None)
            for kind, class_names in _CLASS_NAMES.items()
        }
        self._positions = {target: position for position, target in enumerate(targets)}
        self._pattern_targets = [target for target in targets if target.startswith(PATTERN_TARGET)]
        self._patterns = Patterns([target.removeprefix(PATTERN_TARGET) for target in self._pattern_targets], CONFIG)

    def __contains__(self, target: str) -> bool:
        return target in self._positions

    def first_for(self, name: str) -> str | None:
        matches = [self._pattern_targets[position] for position in self._patterns.matching(name)]
        if name in self._positions:
            matches.append(name)
        return min(matches, key=self._positions.__getitem__, default=None)

    def first_for_class(self, kind: Kind) -> str | None:
        return self._by_class[kind]


class CompressedTensorsLabel(Label):
    """`ignore` comes first. Then the first target decides that matches the layer's name, its parts or its class."""

    source = "compressed_tensors/utils.py"

    def scheme(self, layer: BuiltLayer) -> Scheme | None:
        if layer.kind in _FIRST_RELEASE and not self.since(_FIRST_RELEASE[layer.kind]):
            return None
        if layer.kind is Kind.EXPERTS:
            return self._scheme_of_experts(layer)
        if self._is_ignored(layer):
            return None
        if target := self._target_of(layer):
            return self._schemes[target]
        if layer.kind is Kind.LINEAR and not self.since("0.21"):
            raise UnbuildableError("vLLM needs `targets` or `ignore` to name the module, and neither does")
        return None

    def _scheme_of_experts(self, block: BuiltLayer) -> Scheme | None:
        if not self.since("0.12") and _EVERY_LINEAR in self._schemes:
            return self._schemes[_EVERY_LINEAR]
        parts = block.parts
        if not self.since("0.32"):
            parts = tuple(f"{block.name}.0.{projection}" for projection in EXPERT_PROJECTIONS)
        return agreed(map(self._scheme_of_expert, parts))

    def _scheme_of_expert(self, name: str) -> Scheme | None:
        if self._ignored.first_for(name):
            return None
        target = self._targets.first_for(name) or self._targets.first_for_class(Kind.EXPERTS)
        return self._schemes[target]._replace(origin="") if target else None

    def _is_ignored(self, layer: BuiltLayer) -> bool:
        if self.since("0.30") and self._ignored.first_for(layer.name):
            return True
        if self.since("0.6.6") and layer.name in self._ignored:
            return True
        return agreed(self._ignored.first_for(part) is not None for part in layer.parts)

    def _target_of(self, layer: BuiltLayer) -> str | None:
        by_name = self._targets.first_for(layer.name)
        by_class = self._targets.first_for_class(layer.kind)
        of_parts = [self._targets.first_for(part) for part in layer.parts]
        by_parts = of_parts[0] if all(of_parts) and self.since("0.7.1") else None
        if self.since("0.27"):
            return by_name or by_parts or by_class
        return by_name or by_class or by_parts

    def _renamed(self, target: str) -> str:
        if target.startswith(PATTERN_TARGET):
            if not self.since("0.35"):
                return target
            return PATTERN_TARGET + self.names.of_pattern(target.removeprefix(PATTERN_TARGET))
        if "." in target and self.since("0.9.2"):
            return self.names.of_entry(target)
        return target

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        stated = schemes_by_target(self.settings, CONFIG)
        return {self._renamed(target): scheme for target, scheme in stated.items()}

    @cached_property
    def _targets(self) -> _Targets:
        return _Targets(list(self._schemes))

    @cached_property
    def _ignored(self) -> _Targets:
        return _Targets([self._renamed(target) for target in names_in(self.settings.get("ignore"))])
