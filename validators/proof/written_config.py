"""Hold the quantization config of a conversion's output to its tensors.

The proof reads values as the tensors show them, and engines read them as the config says. So equal weights under a
wrong `bits`, `sym`, `desc_act` or module list are not the same model.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from gptqkit.formats.faults import CheckpointError, Fault, errors_among
from gptqkit.formats.layer import Groups, Layer, Strip, is_out_of_order
from gptqkit.formats.layouts.reading import ReadOptions
from gptqkit.formats.layouts.rules import CONFIG_TENSOR_MISMATCH
from gptqkit.formats.model import Linear, Model, bound
from gptqkit.validators.proof.workspace import check_workspace_config
from gptqkit.validators.rules.module_lists import MODULE_LIST_MISMATCH, MODULE_UNLISTED
from gptqkit.validators.rules.quantization_config import check_quantization_config
from gptqkit.validators.rules.subject import Subject

_FIX = "gptqkit wrote this config, so report it as a bug. Another layout may work meanwhile."


class WrittenConfig:
    """Notes what the output's values show as the proof reads them, which spares a second reading."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # Worker threads only add to these, which needs no lock.
        self._asymmetric: set[str] = set()
        self._shuffled: set[str] = set()

    def watched_model(self) -> Model:
        """The model for the proof to read."""
        linears = {}
        read = self._read
        for name, linear in self._model.linears.items():
            layer = bound(read, linear)
            strips = linear.strips and partial(self._read_strips, linear, linear.strips)
            linears[name] = Linear(name, linear.spec, linear.groups, layer, linear.places, strips=strips)
        return replace(self._model, linears=linears)

    def confirm(self) -> None:
        """After the proof: raise CheckpointError if the config misdescribes the tensors. No --ignore passes it."""
        headers = Subject(self._model, ReadOptions(headers_only=True), surveys={}, blueprint=None)
        faults = [*check_quantization_config(headers), *self._check_values(), *check_workspace_config(self._model)]
        # Other producers get a warning for a dense module that they do not exclude. We always can exclude it.
        errors = errors_among(faults)
        errors += [replace(fault, rule=MODULE_LIST_MISMATCH) for fault in faults if fault.rule is MODULE_UNLISTED]
        if errors:
            raise CheckpointError(*map(_blamed_on_the_output, errors))

    def _read(self, linear: Linear) -> Layer:
        layer = linear.layer()
        self._note(linear, layer)
        return layer

    def _read_strips(self, linear: Linear, strips: Callable[[], Iterator[Strip]]) -> Iterator[Strip]:
        for number, strip in enumerate(strips()):
            if number == 0:
                # A strip's rows are in their stored order, so only the whole module shows act-order.
                self._note(linear, strip.module_groups)
            yield strip

    def _note(self, linear: Linear, values: Layer | Groups) -> None:
        if values.zeros is not None:
            self._asymmetric.add(linear.name)
        if is_out_of_order(values.g_idx, linear.spec):
            self._shuffled.add(linear.name)

    def _check_values(self) -> Iterator[Fault]:
        """Check the two settings that no header shows."""
        model = self._model
        for name in sorted(self._asymmetric | self._shuffled):
            linear = model.linears[name]
            says_symmetric = linear.spec.symmetric
            says_in_order = False
            # A workspace keeps its source's config.json, which its engine does not read.
            if not model.layout.is_workspace and (scheme := model.quantization.scheme(name)):
                says_symmetric |= scheme.sym is True
                says_in_order = scheme.desc_act is False
            if says_symmetric and name in self._asymmetric:
                message = "The config says that the module is symmetric, and it is not."
                yield linear.fault(CONFIG_TENSOR_MISMATCH, message, "zeros", cause="sym")
            if says_in_order and name in self._shuffled:
                message = "The config says that the module's rows are in order, and they are not."
                yield linear.fault(CONFIG_TENSOR_MISMATCH, message, "g_idx", cause="desc_act")


def _blamed_on_the_output(fault: Fault) -> Fault:
    return replace(fault, message=f"In the output: {fault.message}", fix=_FIX, fatal=True, config_only=False)
