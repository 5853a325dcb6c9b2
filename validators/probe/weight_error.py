"""Each module's distance from a base model, against the distance that its codes explain."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.blueprint import Blueprint
from gptqkit.formats.faults import CannotRunError, Fault
from gptqkit.formats.model import Linear
from gptqkit.validators.probe.reference import layers_of
from gptqkit.validators.probe.weights import Piece, Slot, Weights
from gptqkit.validators.tasks import Runner

_CAST_ERROR = 0.003  # one rounding to bfloat16
_UNRELATED = 1.0  # all zeros are this far off; scrambled weights are at 1.2 to 1.4
_MATCHED_COLUMNS, _MATCHED_ROWS = 256, 2048


class Distance(NamedTuple):
    """`expected` is None for a module that is stored dense: nothing says how it was rounded."""

    piece: Piece
    error: float
    expected: float | None

    def limit(self, ratio: float) -> float:
        return _UNRELATED if self.expected is None else min(ratio * self.expected, _UNRELATED)

    def faults(self, ratio: float) -> Iterator[Fault]:
        if not self.error < self.limit(ratio):
            piece, message = self.piece, f"{self.piece.name} is {self.error:.1%} away from the base's weights"
            if piece.linear and self.expected:
                explained = f"{piece.linear.spec.bits}-bit codes explain {self.expected:.1%}"
                yield piece.linear.fault("weight-error", f"{message}, where its {explained}.")
            else:
                yield Fault("weight-error", f"{message}, as unrelated ones are.", piece.tensor.file, piece.name)


class Comparison:
    """Raises CannotRunError if the two are not the same architecture."""

    def __init__(self, source: Weights, base: Weights, blueprint: Blueprint | None) -> None:
        self._source, self._base = source, base
        inside = tuple(f"{name}." for name, _ in layers_of(source.module))
        self._pieces = {
            piece.name: piece
            for name, pieces in source.pieces.items()
            for piece in pieces
            if piece.linear or (name.startswith(inside) and len(piece.tensor.shape) == 2)
        }
        mlps = [(*mlp.feeders, mlp.down) for mlp in (blueprint.mlps if blueprint else [])]
        self._mlps = [names for names in mlps if self._pieces.keys() >= set(names)]
        self._in_mlp = {name for names in self._mlps for name in names}
        self._check_alike()

    def _check_alike(self) -> None:
        source, base = self._source, self._base
        differing = sorted(source.pieces.keys() ^ base.pieces.keys()) or [
            piece.name
            for piece in self._pieces.values()
            if self._fixed_sizes(source, piece) != self._fixed_sizes(base, piece)
        ]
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
        """AWQ and SmoothQuant move a factor per channel between norms and projections. The norms give that away."""
        source, base = self._source, self._base
        return any(
            not torch.allclose(source.read(Slot(name)), base.read(Slot(name)), rtol=0.05, atol=1e-3)
            for name, value in source.held.items()
            if name.endswith("norm.weight") and value.shape == base.held[name].shape
        )

    def measure(self, ratio: float, runner: Runner) -> list[Distance]:
        found: dict[str, Distance] = {}
        with runner.bar("comparing weights", len(self._pieces), "module") as advance:
            for names in [*self._mlps, *((name,) for name in self._pieces if name not in self._in_mlp)]:
                pieces = [self._pieces[name] for name in names]
                found |= {distance.piece.name: distance for distance in self._compare(pieces, ratio)}
                advance(len(names))
        return [found[name] for name in self._pieces]

    def _compare(self, pieces: list[Piece], ratio: float) -> list[Distance]:
        """One module, or the modules of one MLP with its down projection last."""
        ours, theirs = ([self._matrix(side, piece) for piece in pieces] for side in (self._source, self._base))
        expected = [self._expected(*each) for each in zip(pieces, ours, theirs, strict=True)]

        def distances(errors: Sequence[float]) -> list[Distance]:
            return [Distance(*each) for each in zip(pieces, errors, expected, strict=True)]

        if len(pieces) == 1:
            return distances([self._error(ours[0], theirs[0])])
        left, right = _by_channel(ours, theirs)
        errors = self._mlp_errors(left, right)
        if any(not x.error < x.limit(ratio) for x in distances(errors)):
            order = _matching(left, right)
            errors = min(errors, self._mlp_errors(left, [matrix[order] for matrix in right]), key=sum)
        return distances(errors if len(errors) == len(pieces) else [math.hypot(*errors[:2]) / 2**0.5, errors[2]])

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
            factors = (ours[1].norm(dim=1) / theirs[1].norm(dim=1)).log2().round().nan_to_num(0, 0, 0).exp2()[:, None]
            if (factors != 1).any():
                traded = [self._error(ours[1] / factors, theirs[1]), self._error(ours[2] * factors, theirs[2])]
                # A real trade brings both nearer. Otherwise the blame stays where it is.
                if all(after < before for after, before in zip(traded, errors[1:], strict=True)):
                    errors[1:] = traded
        return errors

    def _error(self, ours: Any, theirs: Any) -> float:
        for axis in (0, 1) * 3 if self._smoothed else ():
            sizes = (matrix.norm(dim=axis, keepdim=True) for matrix in (theirs, ours))
            ours = ours * torch.div(*sizes).nan_to_num(1, 1, 1)
        difference = _norm(ours - theirs)
        return difference and difference / (_norm(theirs) or _norm(ours))


def _norm(matrix: Any) -> float:
    """By rows first: one long float32 sum loses digits."""
    return float(matrix.norm(dim=1).double().norm())


def _mean_square_step(linear: Linear) -> float:
    return float(np.square(linear.groups().scales.astype(np.float64)).mean())


def _by_channel(ours: list[Any], theirs: list[Any]) -> list[list[Any]]:
    """Both MLPs with a row for each hidden channel in every matrix, and padded with zeros to one width."""
    width, sides = max(ours[-1].shape[1], theirs[-1].shape[1]), []
    for *feeders, down in (ours, theirs):
        matrices = [*(part for feeder in feeders for part in feeder.split(down.shape[1])), down.T]
        sides.append(
            [x if len(x) == width else torch.nn.functional.pad(x, (0, 0, 0, width - len(x))) for x in matrices]
        )
    return sides


def _matching(ours: list[Any], theirs: list[Any]) -> Any:
    """For each of our hidden channels, the base's most like it, as a folded act-order needs.

    The result is always a permutation and applies to the whole MLP, so it cannot excuse a change of function.
    """
    left, right = (
        torch.cat([torch.nn.functional.normalize(x[:, :_MATCHED_COLUMNS].nan_to_num(0, 0, 0)) for x in side], dim=1)
        for side in (ours, theirs)
    )
    nearest = [(rows @ right.T).max(dim=1) for rows in left.split(_MATCHED_ROWS)]
    likeness, best = (torch.cat(parts).numpy() for parts in zip(*nearest, strict=True))
    surest_first = np.argsort(-likeness, kind="stable")
    taken, claimants = np.unique(best[surest_first], return_index=True)
    order = np.full(len(best), -1)
    order[surest_first[claimants]] = taken
    order[order < 0] = np.setdiff1d(np.arange(len(best)), taken)
    return torch.from_numpy(order)
