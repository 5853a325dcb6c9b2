"""Compare a checkpoint's weights with a base model's, one module or one MLP at a time.

Changes that keep the model's function are no error: an MLP's hidden channels may be reordered, padded or rescaled, and
factors may have moved between norms and projections. Throughout, `ours` is the checkpoint's and `theirs` the base's.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint, Mlp
from gptqkit.formats.dtypes import is_float
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.channel_matching import by_channel, match_channels, powers_of_two
from gptqkit.validators.probe.distance import Distance, frobenius_norm, mean_square_step, relative_error, rounding_noise
from gptqkit.validators.probe.parameters import StoredWeight
from gptqkit.validators.probe.smoothing import was_smoothed, with_factors_of
from gptqkit.validators.probe.streamed_model import StreamedModel, as_torch

_CAST_ERROR = 0.003  # one rounding to bfloat16
_VECTOR_LIMIT = 0.25
_TABLE_LIMIT = 0.5  # a head may have been quantized and stored dense again
_GATED_MATRICES = 3  # gate, up and down


class WeightComparison:
    """A checkpoint paired with its base. Raises CannotRunError if the two are not the same architecture."""

    def __init__(self, source: StreamedModel, base: StreamedModel, blueprint: Blueprint | None) -> None:
        self.base = base
        self._source = source
        self._matrices = _matrices_of(source)
        mlps = blueprint.mlps if blueprint else []
        self._mlps = [mlp for mlp in mlps if all(name in self._matrices for name in _modules_of(mlp))]
        self._in_mlp = {name for mlp in self._mlps for name in _modules_of(mlp)}
        if differing := self._first_difference():
            message = f"{base.title} is not the architecture of {source.title}: they differ at {differing}."
            raise CannotRunError(message, "Give the model that was quantized.")
        self._vectors = list(self._comparable_vectors())
        self._uses_relu = _uses_relu(source)

    def measure(self, max_ratio: float, workers: Workers) -> list[Distance]:
        """The distance of every matrix, and then of each other tensor that is too far."""
        batches = [_modules_of(mlp) for mlp in self._mlps]
        batches += [[name] for name in self._matrices if name not in self._in_mlp]
        measured = {}
        with workers.bar("comparing weights", len(self._matrices), "module") as advance:
            for names in batches:
                for distance in self._compare([self._matrices[name] for name in names], max_ratio):
                    measured[distance.weight.name] = distance
                advance(len(names))
        distances = [measured[name] for name in self._matrices]
        unquantized = [*self._compare_tables(), *self._compare_vectors()]
        return distances + [distance for distance in unquantized if distance.too_far(max_ratio)]

    # What can be compared

    def _first_difference(self) -> str | None:
        """A parameter that only one of the two has, or whose shape differs by more than padding."""
        source = self._source
        base = self.base
        if unshared := source.weights.keys() ^ base.weights.keys():
            return min(unshared)
        for weight in self._matrices.values():
            if self._fixed_sizes(source, weight) != self._fixed_sizes(base, weight):
                return weight.name
        table = source.embedding_weight
        if source.placeholders[table].shape[1:] != base.placeholders[table].shape[1:]:
            return table
        return None

    def _fixed_sizes(self, model: StreamedModel, weight: StoredWeight) -> tuple[int, ...]:
        """The shape of a weight's parameter without an MLP's width, to which either side may have been padded."""
        shape = tuple(model.placeholders[weight.region.parameter].shape)
        if weight.name not in self._in_mlp:
            return shape
        *experts, outputs, inputs = shape
        if weight.region.transposed or roles.stores_inputs_first(model.stored.decoder_type, weight.name):
            *experts, inputs, outputs = shape
        if _is_row_parallel(weight):
            return (*experts, outputs)
        return (*experts, inputs)

    def _comparable_vectors(self) -> Iterator[StoredWeight]:
        """The norms and biases, but for the biases of hidden channels: those go where a conversion moves them."""
        movable = {f"{feeder}.bias" for mlp in self._mlps for feeder in mlp.feeders}
        for weight in self._source.all_weights():
            if len(weight.tensor.shape) != 1 or not is_float(weight.tensor.dtype) or weight.name in movable:
                continue
            parameter = weight.region.parameter
            if self._source.placeholders[parameter].shape == self.base.placeholders[parameter].shape:
                yield weight

    @cached_property
    def _smoothed(self) -> bool:
        return was_smoothed(self._source, self.base, self._vectors, list(self._matrices.values()))

    # The tensors that quantizing leaves alone

    def _compare_tables(self) -> Iterator[Distance]:
        """The head and the embedding, unless they are packed. A tied pair is compared once."""
        source = self._source
        parameters = {source.weights[table][0].name: table for table in (source.head_weight, source.embedding_weight)}
        for name, parameter in parameters.items():
            if name not in self._matrices:
                yield Distance(source.weights[parameter][0], self._table_error(parameter), None, _TABLE_LIMIT)

    def _table_error(self, parameter: str) -> float:
        """The relative error over the rows that both have, read a block at a time."""
        difference = 0.0
        size = 0.0
        blocks = zip(self._source.blocks(parameter), self.base.blocks(parameter), strict=False)
        for (_, our_block), (_, base_block) in blocks:
            rows = min(len(our_block), len(base_block))
            ours = as_torch(our_block[:rows])
            theirs = as_torch(base_block[:rows])
            difference = math.hypot(difference, frobenius_norm(ours - theirs))
            size = math.hypot(size, frobenius_norm(theirs))
        return difference / (size or 1)

    def _compare_vectors(self) -> Iterator[Distance]:
        """The norms and biases, unless smoothing has changed them on purpose."""
        if self._smoothed:
            return
        for weight in self._vectors:
            ours = self._source.read(weight.region).unsqueeze(0)
            theirs = self.base.read(weight.region).unsqueeze(0)
            yield Distance(weight, relative_error(ours, theirs), None, _VECTOR_LIMIT)

    # The projections

    def _compare(self, weights: list[StoredWeight], max_ratio: float) -> list[Distance]:
        """Compare one module, or the modules of one MLP with its down projection last."""
        ours = [self._source.read_matrix(weight.region, weight.name) for weight in weights]
        theirs = [self.base.read_matrix(weight.region, weight.name) for weight in weights]
        if self._uses_relu and _is_row_parallel(weights[-1]):
            theirs[-1] = _without_dead_inputs(ours[-1], theirs[-1])
        expected = [self._expected_error(*module) for module in zip(weights, ours, theirs, strict=True)]
        if len(weights) == 1:
            return _distances(weights, [self._error(ours[0], theirs[0])], expected)

        width = max(ours[-1].shape[1], theirs[-1].shape[1])
        our_channels = by_channel(ours, width)
        base_channels = by_channel(theirs, width)
        errors = self._mlp_errors(our_channels, base_channels)
        # Matching channels is slow, so it is tried only where they do not fit as they lie.
        if any(distance.too_far(max_ratio) for distance in _distances(weights, errors, expected)):
            order = match_channels(our_channels, base_channels)
            reordered_errors = self._mlp_errors(our_channels, [matrix[order] for matrix in base_channels])
            errors = min(errors, reordered_errors, key=sum)
        return _distances(weights, errors, expected)

    def _expected_error(self, weight: StoredWeight, ours: Any, theirs: Any) -> float | None:
        """The relative error that rounding explains. None if the weight is not packed."""
        if weight.linear is None:
            return None
        # A base that is packed has a rounding of its own, and may divide the parameter in another way.
        base_steps = []
        for other in self.base.weights[weight.region.parameter]:
            if other.linear and other.region.expert == weight.region.expert:
                base_steps.append(mean_square_step(other.linear))
        base_step = sum(base_steps) / max(len(base_steps), 1)
        noise = rounding_noise(mean_square_step(weight.linear), ours) + rounding_noise(base_step, theirs)
        return math.sqrt(noise + _CAST_ERROR**2)

    def _mlp_errors(self, ours: list[Any], theirs: list[Any]) -> list[float]:
        """The error of each matrix of an MLP. In a gated one, powers of two may have moved between up and down."""
        errors = [self._error(*pair) for pair in zip(ours, theirs, strict=True)]
        if len(ours) != _GATED_MATRICES:
            return errors
        _, our_up, our_down = ours
        _, base_up, base_down = theirs
        factors = powers_of_two(our_up, base_up)
        if (factors == 1).all():
            return errors
        gate_error, up_error, down_error = errors
        rescaled_up_error = self._error(our_up / factors, base_up)
        rescaled_down_error = self._error(our_down * factors, base_down)
        # Undoing a real rescale brings both nearer. Otherwise the blame stays where it is.
        if rescaled_up_error < up_error and rescaled_down_error < down_error:
            return [gate_error, rescaled_up_error, rescaled_down_error]
        return errors

    def _error(self, ours: Any, theirs: Any) -> float:
        if self._smoothed:
            theirs = with_factors_of(ours, theirs)
        return relative_error(ours, theirs)


def _matrices_of(model: StreamedModel) -> dict[str, StoredWeight]:
    """By name, every packed module, and every float matrix within a layer."""
    matrices = {}
    for weight in model.all_weights():
        is_float_matrix = len(weight.tensor.shape) == 2 and is_float(weight.tensor.dtype)
        if weight.linear or (is_float_matrix and model.is_in_a_layer(weight.region.parameter)):
            matrices[weight.name] = weight
    return matrices


def _modules_of(mlp: Mlp) -> list[str]:
    return [*mlp.feeders, mlp.down]


def _is_row_parallel(weight: StoredWeight) -> bool:
    """Whether it ends a block, as a down projection does."""
    return roles.split_of(weight.name) == "row"


def _uses_relu(model: StreamedModel) -> bool:
    config = model.skeleton.config.get_text_config()
    return any("relu" in str(getattr(config, key, "")) for key in ("hidden_act", "activation_function"))


def _without_dead_inputs(ours: Any, theirs: Any) -> Any:
    """Zero the base's columns where ours are: GPTQ zeroes an input that never fired on its calibration text."""
    if ours.shape != theirs.shape:
        return theirs
    alive = ours.any(dim=0)
    return theirs * alive if alive.any() else theirs


def _distances(
    weights: Sequence[StoredWeight], errors: Sequence[float], expected: Sequence[float | None]
) -> list[Distance]:
    """Give each weight its error. A fused gate_up_proj has two, and gets their root mean square."""
    if len(errors) > len(weights):
        gate_error, up_error, down_error = errors
        errors = [math.hypot(gate_error, up_error) / math.sqrt(2), down_error]
    return [Distance(*fields) for fields in zip(weights, errors, expected, strict=True)]
