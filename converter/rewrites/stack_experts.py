"""Stack a layer's dense experts, in the families whose loaders read them in no other form."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import TypeAlias

import numpy as np

from gptqkit.converter.rewrites.draft import Draft
from gptqkit.formats.architectures.family import ExpertNames, Stacking
from gptqkit.formats.architectures.stacked_experts import BIAS_SUFFIX, DOWN, GATE_UP
from gptqkit.formats.dtypes import Array, DType, is_float, raw_bits, rounded
from gptqkit.formats.expert_halves import stacking_of
from gptqkit.formats.fields import transposed
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import ComputedTensor, Tensor, row_ranges

# For each expert, the names of the tensors whose outputs it joins: gate and up, or just one.
_Members: TypeAlias = list[list[str]]


def stack_experts(draft: Draft) -> Draft:
    """Stack every layer's experts, unless some are still packed. A layer whose experts do not match is left apart."""
    model = draft.model
    stacking = stacking_of(model)
    if stacking is None or any(".experts." in name for name in model.linears):
        return draft
    tensors = dict(model.tensors)
    layers = 0
    for block, experts in _experts_by_block(model.tensors, stacking).items():
        stacks = _members_by_stack(block, experts, stacking)
        if any(name in tensors or not _are_alike(members, tensors) for name, members in stacks.items()):
            continue
        for name, members in stacks.items():
            taken = [[tensors.pop(member) for member in expert] for expert in members]
            tensors[name] = _stack(taken, stacking, model.dtype)
        layers += 1
    if not layers:
        return draft
    stacked = draft.with_weights(model.linears, tensors).with_new_blueprint()
    return stacked.noting(RewriteKind.STACK_EXPERTS, "a layer's experts as gate_up_proj and down_proj", layers)


def _experts_by_block(tensors: Mapping[str, Tensor], stacking: Stacking) -> dict[str, list[ExpertNames]]:
    """The experts of each block that has them apart, in order."""
    by_first_down = {f"{names.down.format(0)}.weight": names for names in stacking.names_apart}
    blocks = {}
    for name in tensors:
        holder, _, inside = name.partition(".experts.")
        if names := by_first_down.get(inside):
            block = f"{holder}.experts"
            blocks[block] = list(_stored_experts(tensors, block, names))
    return blocks


def _stored_experts(tensors: Mapping[str, Tensor], block: str, names: ExpertNames) -> Iterator[ExpertNames]:
    for number in count():
        expert = names.numbered(block, number)
        if f"{expert.down}.weight" not in tensors:
            return
        yield expert


def _members_by_stack(block: str, experts: list[ExpertNames], stacking: Stacking) -> dict[str, _Members]:
    """What goes into each of a block's stacked tensors."""
    suffixes = {"weight": ""}
    if stacking.biases:
        suffixes["bias"] = BIAS_SUFFIX
    stacks = {}
    for part, suffix in suffixes.items():
        stacks[f"{block}.{GATE_UP}{suffix}"] = [[f"{name}.{part}" for name in expert.feeders] for expert in experts]
        stacks[f"{block}.{DOWN}{suffix}"] = [[f"{expert.down}.{part}"] for expert in experts]
    return stacks


def _are_alike(members: _Members, tensors: Mapping[str, Tensor]) -> bool:
    """Whether they are all there, as float matrices or vectors of one shape."""
    shapes = set()
    for expert in members:
        for name in expert:
            tensor = tensors.get(name)
            if tensor is None or not is_float(tensor.dtype) or len(tensor.shape) not in (1, 2):
                return False
            shapes.add(tensor.shape)
    return len(shapes) == 1


def _stack(experts: list[list[Tensor]], stacking: Stacking, model_dtype: DType) -> Tensor:
    """A lazy stack of weights, each [N, K], or of biases. Members of several float types take the model's."""
    first = experts[0][0]
    is_one_type = all(member.dtype == first.dtype for expert in experts for member in expert)
    dtype = first.dtype if is_one_type else model_dtype
    joined_shape = (len(experts[0]) * first.shape[0], *first.shape[1:])
    turn = _is_turned(joined_shape, stacking)
    shape = (len(experts), *(joined_shape[::-1] if turn else joined_shape))
    one_expert = partial(_expert_values, dtype=dtype, interleaved=stacking.interleaved, turn=turn)

    def blocks() -> Iterator[Array]:
        for start, stop in row_ranges(shape):  # one expert at a time, unless they are small
            values = [one_expert(expert) for expert in experts[start:stop]]
            block = values[0][None] if len(values) == 1 else np.stack(values)
            yield block.view(dtype)

    return ComputedTensor(dtype, shape, first.file, blocks)


def _is_turned(shape: tuple[int, ...], stacking: Stacking) -> bool:
    """Whether the stack holds a weight of this shape transposed."""
    if len(shape) == 1 or not stacking.inputs_first:
        return False
    is_square = shape[0] == shape[1]
    return not (stacking.order_by_shape and is_square)


def _expert_values(members: list[Tensor], dtype: DType, interleaved: bool, turn: bool) -> Array:
    """One expert's place in the stack, as raw bits, which NumPy moves far quicker than bfloat16."""
    values = _joined([raw_bits(rounded(member.read(), dtype)) for member in members], interleaved)
    return transposed(values) if turn else values


def _joined(parts: list[Array], interleaved: bool) -> Array:
    """The outputs of gate and up in turn, or the gate's and then the up projection's."""
    if len(parts) == 1:
        return parts[0]
    if interleaved:
        return np.stack(parts, axis=1).reshape(-1, *parts[0].shape[1:])
    return np.concatenate(parts)
