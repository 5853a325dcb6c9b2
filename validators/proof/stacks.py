"""See stacked experts one by one, under the names that the other side has for them.

The writer stacks them in converter/rewrites/stack_experts.py. Nothing here may call that, or its transpose: a mistake
that is made on both sides cancels itself.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gptqkit.formats import limits
from gptqkit.formats.architectures.family import ExpertNames, Stacking
from gptqkit.formats.architectures.stacked_experts import BIAS_SUFFIX, DOWN, GATE_UP
from gptqkit.formats.dtypes import Array, is_float, raw_bits
from gptqkit.formats.expert_halves import stacking_of
from gptqkit.formats.model import Model
from gptqkit.formats.tensor import ComputedTensor, StoredTensor, Tensor, row_ranges
from gptqkit.validators.proof.matrix import sizes_of


class Unstacked(NamedTuple):
    """A model with views of single experts in place of some of its stacks."""

    model: Model
    stored_as: dict[str, str]  # the stack behind each view
    layers: int  # how many had their stacks replaced


class _Apart(NamedTuple):
    """How the other side has a block's experts."""

    names: ExpertNames
    hidden: int


def with_experts_apart(model: Model, other: Model) -> Unstacked:
    """Take apart each stack whose experts the other model has one by one."""
    stacking = stacking_of(other)
    if stacking is None:
        return Unstacked(model, {}, 0)
    tensors = dict(model.tensors)
    stored_as: dict[str, str] = {}
    blocks = set()
    for name, stack in model.tensors.items():
        block, _, leaf = name.rpartition(".")
        if not block.endswith(".experts") or not _is_stack(leaf, stack):
            continue
        apart = _apart_in(other, block, stacking)
        # A side that has its experts in both forms keeps its stack, for which nothing then accounts.
        if apart is None or _apart_in(model, block, stacking):
            continue
        views = _views(name, stack, stacking, apart)
        if not views or views.keys() & tensors.keys():
            continue
        del tensors[name]
        tensors |= views
        stored_as |= dict.fromkeys(views, name)
        blocks.add(block)
    return Unstacked(replace(model, tensors=tensors), stored_as, len(blocks))


def _is_stack(leaf: str, tensor: Tensor) -> bool:
    dimensions = 2 if leaf.endswith(BIAS_SUFFIX) else 3
    is_named_so = leaf.removesuffix(BIAS_SUFFIX) in (GATE_UP, DOWN)
    return is_named_so and len(tensor.shape) == dimensions and is_float(tensor.dtype) and tensor.nbytes > 0


def _apart_in(model: Model, block: str, stacking: Stacking) -> _Apart | None:
    for names in stacking.names_apart:
        down = model.module(names.numbered(block, 0).down)
        if down is not None and len(sizes := sizes_of(down, inputs_first=False)) == 2:
            return _Apart(names, hidden=sizes[1])
    return None


def _views(name: str, stack: Tensor, stacking: Stacking, apart: _Apart) -> dict[str, Tensor]:
    """The weights or biases that make up a stack, by name. Between them they cover all of it."""
    block, _, leaf = name.rpartition(".")
    is_bias = leaf.endswith(BIAS_SUFFIX)
    is_down = leaf.startswith(DOWN)
    if stack.shape[0] > limits.EXPERTS or (is_bias and not stacking.biases):
        return {}
    inputs_first = not is_bias and _has_inputs_first(stack, stacking, is_down, apart.hidden)
    outputs = stack.shape[2 if inputs_first else 1]
    part = "bias" if is_bias else "weight"
    views = {}
    for number in range(stack.shape[0]):
        expert = apart.names.numbered(block, number)
        modules = (expert.down,) if is_down else expert.feeders
        for module, own in zip(modules, _shares(outputs, len(modules), stacking), strict=True):
            views[f"{module}.{part}"] = _view(stack, number, own, inputs_first)
    return views


def _has_inputs_first(stack: Tensor, stacking: Stacking, is_down: bool, hidden: int) -> bool:
    """Whether transformers reads the stack as [E, K, N]."""
    if not stacking.order_by_shape:
        return stacking.inputs_first
    hidden_axis_if_outputs_first = 1 if is_down else 2
    return stack.shape[hidden_axis_if_outputs_first] != hidden


def _shares(outputs: int, modules: int, stacking: Stacking) -> list[range]:
    """Which of an expert's outputs belong to each module: to one alone, or to gate and to up."""
    every = range(outputs)
    if modules == 1:
        return [every]
    if stacking.interleaved:
        return [every[0::2], every[1::2]]
    return [every[: outputs // 2], every[outputs // 2 :]]


def _view(stack: Tensor, number: int, outputs: range, inputs_first: bool) -> Tensor:
    """These outputs of one expert, as a module of its own would store them: [N, K], or [N] for a bias."""
    inputs = stack.shape[1:2] if inputs_first else stack.shape[2:]
    shape = (len(outputs), *inputs)

    def blocks() -> Iterator[Array]:
        expert = raw_bits(_read_expert(stack, number))
        by_output = expert.T if inputs_first else expert
        own = by_output[outputs.start : outputs.stop : outputs.step]
        for start, stop in row_ranges(shape):
            yield np.ascontiguousarray(own[start:stop]).view(stack.dtype)

    return ComputedTensor(stack.dtype, shape, stack.file, blocks)


def _read_expert(stack: Tensor, number: int) -> Array:
    """One expert's values. Only a stack from a pickle has to be read whole."""
    if isinstance(stack, StoredTensor):
        return stack.rows(number, number + 1).reshape(stack.shape[1:])
    return np.asarray(stack.read()[number])
