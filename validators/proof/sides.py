"""Bring two models to the same names, so that their modules pair up."""

from dataclasses import replace
from functools import partial

import numpy as np

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.table import blueprint_of
from gptqkit.formats.layer import Layer
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.transforms import take_outputs
from gptqkit.validators.proof.operands import select_along


class Side:
    """A model under standard names. `stored_as` gives the names that were changed."""

    def __init__(self, model: Model, other: Model) -> None:
        self.stored_as: dict[str, str] = {}
        self.model = replace(
            model,
            linears={self._standard(model, name): linear for name, linear in model.linears.items()},
            tensors={self._standard(model, name): tensor for name, tensor in model.tensors.items()},
        )
        if len(self.model.linears) + len(self.model.tensors) < len(model.linears) + len(model.tensors):
            # It has a module under both spellings; neither may hide the other.
            self.model, self.stored_as = replace(model, linears=dict(model.linears), tensors=dict(model.tensors)), {}
        if model.model_type == "phi3":
            self._split_gate_up(other)
        self.blueprint = blueprint_of(self.model)

    def _standard(self, model: Model, name: str) -> str:
        standard = roles.standard_name(model.model_type, name)
        if standard != name:
            self.stored_as[standard] = name
        return standard

    def _split_gate_up(self, other: Model) -> None:
        model = self.model
        for name in [*model.linears, *model.tensors]:
            block, found, suffix = name.partition(".gate_up_proj")
            if (
                not found
                or other.module(f"{block}.gate_proj") is None
                or model.module(f"{block}.gate_proj")
                and not suffix
            ):
                continue
            linear, tensor = model.linears.pop(name, None), model.tensors.pop(name, None)
            size = linear.spec.outputs if linear else tensor.shape[0] if tensor and tensor.shape else 0
            for part, index in zip(("gate_proj", "up_proj"), np.array_split(np.arange(size), 2), strict=True):
                half = f"{block}.{part}{suffix}"
                self.stored_as[half] = name
                if linear:
                    spec = linear.spec._replace(outputs=len(index))
                    model.linears[half] = linear.derive(spec, partial(_outputs, linear, index))
                elif tensor:
                    model.tensors[half] = select_along(tensor, index, 0)

    def stored_names(self, *names: str) -> list[str]:
        return [self.stored_as.get(name, name) for name in names]


def _outputs(linear: Linear, index: np.ndarray) -> Layer:
    return take_outputs(linear.layer(), index)
