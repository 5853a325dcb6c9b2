"""Account for a tensor that only one side has. That is allowed only where it provably does nothing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gptqkit.formats.dtypes import all_zero
from gptqkit.formats.loader_tensors import activation_scales
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import Tensor
from gptqkit.validators.proof.floats import numbers_of
from gptqkit.validators.proof.modules import compare_tensor, one_sided
from gptqkit.validators.proof.pair import Pair
from gptqkit.validators.proof.records import Compared


class InertnessCheck(NamedTuple):
    """The comparison that shows a tensor to be inert, and the right side's tensors that it reads."""

    run: Callable[[], Compared]
    reads: list[str]


def inertness_check(pair: Pair, name: str, tensor: Tensor, in_left: bool) -> InertnessCheck | None:
    """How to prove that the side without this tensor does not need it. None if it does need it."""
    having = pair.left if in_left else pair.right
    lacking = pair.right if in_left else pair.left
    reads = [] if in_left else [name]
    if name in activation_scales(having.model).values():
        return InertnessCheck(partial(_prove_ones, name, tensor, in_left), reads)
    blueprint = lacking.blueprint
    if blueprint is None:
        return None
    module, _, part = name.rpartition(".")
    if part == "bias" and blueprint.lacks_bias(module):
        return InertnessCheck(partial(_prove_zero, name, tensor, in_left), reads)
    if name.endswith("rotary_emb.inv_freq"):  # loaders compute it from the config
        return InertnessCheck(partial(_inert, in_left), reads)

    # A tied head may be stored as a copy of the embedding, or not at all.
    embedding = lacking.model.tensors.get(blueprint.embedding)
    is_tied_head = blueprint.tied and name == f"{blueprint.head}.weight"
    if not is_tied_head or embedding is None or embedding.shape != tensor.shape:
        return None
    if in_left:
        return InertnessCheck(partial(compare_tensor, name, tensor, embedding), [blueprint.embedding])
    return InertnessCheck(partial(compare_tensor, name, embedding, tensor), reads)


def _prove_zero(name: str, bias: Tensor, in_left: bool) -> Compared:
    if all_zero(bias.read()):
        return _inert(in_left)
    return Compared(faults=(one_sided(name, bias.file, in_left),))


def _prove_ones(name: str, scales: Tensor, in_left: bool) -> Compared:
    if (numbers_of(scales.read()) == 1).all():
        return _inert(in_left)
    return Compared(faults=(one_sided(name, scales.file, in_left),))


def _inert(in_left: bool) -> Compared:
    """Only what the left side has and the right lacks was dropped."""
    return Compared(rewrites=(RewriteKind.DROP_INERT,) if in_left else ())
