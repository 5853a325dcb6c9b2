"""Each module's distance from a base model, against the distance that its codes explain."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.dtypes import is_float, widened
from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.model import Linear
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.channel_matching import by_channel, matching, powers_of_two
from gptqkit.validators.probe.reference import layers_of
from gptqkit.validators.probe.rules import WEIGHT_ERROR
from gptqkit.validators.probe.weights import Piece, Weights, as_torch

_CAST_ERROR = 0.003  # one rounding to bfloat16
_UNRELATED = 1.0  # all zeros are this far off; scrambled weights are at 1.2 to 1.4
_CHANGED_VECTOR, _CHANGED_TABLE = 0.25, 0.5  # a head may have been quantized and stored dense again
_MOST_NEIGHBOURS = 8
_LARGEST_SMOOTHING = 256


class Distance(NamedTuple):
    """`expected` is None for a tensor that is stored dense: nothing says how it was rounded."""

    piece: Piece
    error: float
    expected: float | None
    dense_limit: float = _UNRELATED

    def too_far(self, ratio: float) -> bool:
        if self.expected is None:
            return not self.error < self.dense_limit
        # At 2 bits, a few times the expected error is more than scrambling gives.
        return not self.error < min(ratio * self.expected, math.hypot(_UNRELATED, self.expected))

    def faults(self, ratio: float) -> Iterator[Fault]:
        if not self.too_far(ratio):
            return
        piece, distance = self.piece, f"is {self.error:.1%} away from the base's weights"
        if not math.isfinite(self.error):
            message = f"{piece.name} has weights that are not finite."
        elif piece.linear:
            message = (
                f"{piece.name} {distance}, where its {piece.linear.spec.bits}-bit codes explain {self.expected:.1%}."
            )
        else:
            message = f"{piece.name} {distance}, though it is not quantized."
        if piece.linear:
            yield piece.linear.fault(WEIGHT_ERROR, message)
        else:
            yield Fault(WEIGHT_ERROR, message, piece.tensor.file, piece.name)


class Comparison:
    """Raises CannotRunError if the two are not the same architecture."""

    def __init__(self, source: Weights, base: Weights, blueprint: Blueprint | None) -> None:
        self._source, self._base = source, base
        inside = tuple(f"{name}." for name, _ in layers_of(source.module))
        self._pieces = {
            piece.name: piece
            for name, pieces in source.pieces.items()
            for piece in pieces
            if piece.linear
            or (name.startswith(inside) and len(piece.tensor.shape) == 2 and is_float(piece.tensor.dtype))
        }
        mlps = [(*mlp.feeders, mlp.down) for mlp in (blueprint.mlps if blueprint else [])]
        self._mlps = [names for names in mlps if self._pieces.keys() >= set(names)]
        self._in_mlp = {name for names in self._mlps for name in names}
        self._check_alike()
        # The biases of hidden channels follow those wherever a conversion moves them.
        moved = {f"{name}.bias" for names in self._mlps for name in names[:-1]}
        self._vectors = [
            piece
            for name, pieces in source.pieces.items()
            for piece in pieces
            if len(piece.tensor.shape) == 1 and piece.name not in moved
            if source.held[name].shape == base.held[name].shape and is_float(piece.tensor.dtype)
        ]
        config = source.module.config.get_text_config()
        self._relu = any("relu" in str(getattr(config, key, "")) for key in ("hidden_act", "activation_function"))

    def _check_alike(self) -> None:
        source, base = self._source, self._base
        differing = sorted(source.pieces.keys() ^ base.pieces.keys()) or [
            piece.name
            for piece in self._pieces.values()
            if self._fixed_sizes(source, piece) != self._fixed_sizes(base, piece)
        ]
        table = f"{source.embedding}.weight"
        if not differing and source.held[table].shape[1:] != base.held[table].shape[1:]:
            differing = [table]
        if differing:
            titles = f"{base.model.folder.title} is not the architecture of {source.model.folder.title}"
            raise CannotRunError(f"{titles}: they differ at {differing[0]}.", "Give the model that was quantized.")

    def _fixed_sizes(self, weights: Weights, piece: Piece) -> tuple[int, ...]:
        """An MLP's width is left out, since either side may be padded."""
        shape = tuple(weights.held[piece.slot.parameter].shape)
        if piece.name not in self._in_mlp:
            return shape
        inputs_first = roles.stores_inputs_first(weights.model.model_type, piece.name)
        return *shape[:-2], shape[-2 if (roles.split_of(piece.name) == "row") != inputs_first else -1]

    @cached_property
    def _smoothed(self) -> bool:
        """Whether factors per channel were moved between norms and projections, as AWQ and SmoothQuant move them."""
        return any(self._is_offset(piece) for piece in self._vectors if "norm" in piece.name or "ln" in piece.name)

    def _is_offset(self, norm: Piece) -> bool:
        """Whether the norm was changed, and a projection beside it undoes that. Damage to a norm has no such twin."""
        ours, theirs = self._source.read(norm.slot), self._base.read(norm.slot)
        if torch.allclose(ours, theirs, rtol=0.05, atol=1e-3):
            return False
        layer = norm.name.rpartition(".")[0] + "."
        beside = (x for name, x in self._pieces.items() if name.startswith(layer) and len(ours) in x.tensor.shape)
        for piece in islice(beside, _MOST_NEIGHBOURS):
            left, right = (self._matrix(side, piece).norm(dim=0) for side in (self._source, self._base))
            for shift in (0, 1) if left.shape == right.shape == ours.shape else ():  # Gemma's norms store w - 1
                change = ((ours + shift) / (theirs + shift)).abs().log()
                if (change + (left / right).log()).abs().nanmean() < change.abs().nanmean() / 2:
                    return True
        return False

    def measure(self, ratio: float, workers: Workers) -> list[Distance]:
        found: dict[str, Distance] = {}
        with workers.bar("comparing weights", len(self._pieces), "module") as advance:
            for names in [*self._mlps, *((name,) for name in self._pieces if name not in self._in_mlp)]:
                pieces = [self._pieces[name] for name in names]
                found |= {distance.piece.name: distance for distance in self._compare(pieces, ratio)}
                advance(len(names))
        return [*(found[name] for name in self._pieces), *(x for x in self._untouched() if x.too_far(ratio))]

    def _untouched(self) -> Iterator[Distance]:
        """The tensors that quantizing leaves alone: embedding, head, norms and biases."""
        source, base = self._source, self._base
        tables = {source.pieces[f"{name}.weight"][0].name: f"{name}.weight" for name in (source.head, source.embedding)}
        for parameter in (parameter for name, parameter in tables.items() if name not in self._pieces):
            difference = size = 0.0
            for (_, left), (_, right) in zip(source.blocks(parameter), base.blocks(parameter), strict=False):
                ours, theirs = as_torch(left[: len(right)]), as_torch(right[: len(left)])  # one may have more rows
                difference, size = math.hypot(difference, _norm(ours - theirs)), math.hypot(size, _norm(theirs))
            yield Distance(source.pieces[parameter][0], difference / (size or 1), None, _CHANGED_TABLE)
        for piece in () if self._smoothed else self._vectors:
            ours, theirs = source.read(piece.slot), base.read(piece.slot)
            yield Distance(piece, _relative(ours[None], theirs[None]), None, _CHANGED_VECTOR)

    def _compare(self, pieces: list[Piece], ratio: float) -> list[Distance]:
        """One module, or the modules of one MLP with its down projection last."""
        ours, theirs = ([self._matrix(side, piece) for piece in pieces] for side in (self._source, self._base))
        if self._relu and roles.split_of(pieces[-1].name) == "row" and ours[-1].shape == theirs[-1].shape:
            # GPTQ zeroes the weights of an input that never fired on its calibration text.
            alive = ours[-1].any(dim=0)
            theirs[-1] = theirs[-1] * alive if alive.any() else theirs[-1]
        expected = [self._expected(*each) for each in zip(pieces, ours, theirs, strict=True)]

        def distances(errors: Sequence[float]) -> list[Distance]:
            if len(errors) > len(pieces):  # the halves of a fused gate_up_proj
                errors = [math.hypot(*errors[:2]) / math.sqrt(2), errors[2]]
            return [Distance(*each) for each in zip(pieces, errors, expected, strict=True)]

        if len(pieces) == 1:
            return distances([self._error(ours[0], theirs[0])])
        left, right = by_channel(ours, theirs)
        errors = self._mlp_errors(left, right)
        if any(x.too_far(ratio) for x in distances(errors)):
            order = matching(left, right)
            errors = min(errors, self._mlp_errors(left, [matrix[order] for matrix in right]), key=sum)
        return distances(errors)

    def _matrix(self, weights: Weights, piece: Piece) -> Any:
        """[N, K]."""
        values = weights.read(piece.slot)
        return values.T if roles.stores_inputs_first(weights.model.model_type, piece.name) else values

    def _expected(self, piece: Piece, ours: Any, theirs: Any) -> float | None:
        if piece.linear is None:
            return None
        # A base that is packed has a rounding of its own. Its pieces may be cut otherwise than ours.
        alike = [x.linear for x in self._base.pieces[piece.slot.parameter] if x.slot.expert == piece.slot.expert]
        steps = [_mean_square_step(linear) for linear in alike if linear]
        noises = [(_mean_square_step(piece.linear), ours), (sum(steps) / max(len(steps), 1), theirs)]
        shares = [step / 12 * values.numel() / (_norm(values) ** 2 or math.inf) for step, values in noises]
        return math.sqrt(sum(shares) + _CAST_ERROR**2)

    def _mlp_errors(self, ours: list[Any], theirs: list[Any]) -> list[float]:
        errors = [self._error(*pair) for pair in zip(ours, theirs, strict=True)]
        if len(ours) == 3:  # gated, so a power of two may have moved between up and down
            factors = powers_of_two(ours[1], theirs[1])
            if (factors != 1).any():
                traded = [self._error(ours[1] / factors, theirs[1]), self._error(ours[2] * factors, theirs[2])]
                # A real trade brings both nearer. Otherwise the blame stays where it is.
                if all(after < before for after, before in zip(traded, errors[1:], strict=True)):
                    errors[1:] = traded
        return errors

    def _error(self, ours: Any, theirs: Any) -> float:
        for axis in (0, 1) * 3 if self._smoothed else ():
            sizes = (matrix.norm(dim=axis, keepdim=True) for matrix in (ours, theirs))
            theirs = theirs * torch.div(*sizes).nan_to_num(1, 1, 1).clamp(1 / _LARGEST_SMOOTHING, _LARGEST_SMOOTHING)
        return _relative(ours, theirs)


def _relative(ours: Any, theirs: Any) -> float:
    difference = _norm(ours - theirs)
    return difference and difference / (_norm(theirs) or _norm(ours))


def _norm(matrix: Any) -> float:
    """By rows first: one long float32 sum loses digits."""
    return float(matrix.norm(dim=1).double().norm())


def _mean_square_step(linear: Linear) -> float:
    return float(np.square(widened(linear.groups().scales), dtype=np.float64).mean())
