"""Put values into a skeleton for as long as a forward pass needs them, and take them out again."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from gptqkit.formats.faults import CannotRunError
from gptqkit.validators.probe.parameters import Region
from gptqkit.validators.probe.streamed_model import StreamedModel, as_torch


class SparseEmbedding:
    """Fills in only the embeddings' rows that are in use, so the system never backs the rest with memory."""

    def __init__(self, model: StreamedModel, expected_tokens: Iterable[int]) -> None:
        self._model = model
        self._expected = set(expected_tokens)
        self._filled: dict[str, set[int]] = {table: set() for table in model.token_tables}

    @property
    def was_used(self) -> bool:
        return bool(self._filled[self._model.embedding_weight])

    def fill(self, table: str, embedding: Any, inputs: tuple[Any, ...]) -> None:
        """A forward pre-hook that reads the rows of the tokens that are about to be looked up."""
        lacking = set(inputs[0].flatten().tolist()) - self._filled[table]
        if not lacking:
            return
        lacking |= self._expected  # all the prompts' rows at once, to read the table only once
        for tokens, rows in self._model.rows_of(table, np.array(sorted(lacking))):
            embedding.weight[tokens] = rows
        self._filled[table] |= lacking


@contextmanager
def all_but_layers_loaded(model: StreamedModel, embedding: SparseEmbedding) -> Iterator[None]:
    """Ready everything outside the layers. The embedding and the head are large, so neither is ever whole in memory."""
    _compute_buffers(model)
    tables = (*model.token_tables, model.head_weight)
    small = [name for name in model.weights if not model.is_in_a_layer(name) and name not in tables]
    with ExitStack() as stack:
        stack.enter_context(_holding(model, {name: model.read(Region(name)) for name in small}))

        for table in model.token_tables:
            unfilled = torch.empty(model.placeholders[table].shape)
            stack.enter_context(_holding(model, {table: unfilled}))
            module = model.skeleton.get_submodule(table.removesuffix(".weight"))
            stack.enter_context(module.register_forward_pre_hook(partial(embedding.fill, table)))

        head = model.skeleton.get_submodule(model.head)
        head.forward = partial(_apply_head, model)
        stack.callback(delattr, head, "forward")
        yield


@contextmanager
def layer_loaded(model: StreamedModel, layer: str) -> Iterator[None]:
    """Hold one layer's weights in memory."""
    parameters = [f"{layer}.{name}" for name in model.layers[layer].state_dict()]
    with _holding(model, {name: model.read(Region(name)) for name in parameters if name in model.weights}):
        yield


@contextmanager
def _holding(model: StreamedModel, values: dict[str, Any]) -> Iterator[None]:
    """Put values in place of their placeholders, and put the placeholders back afterwards."""
    try:
        for name, value in values.items():
            if isinstance(model.placeholders[name], torch.nn.Parameter):
                value = torch.nn.Parameter(value, requires_grad=False)
            _assign(model, name, value)
        yield
    finally:
        for name in values:
            _assign(model, name, model.placeholders[name])


def _assign(model: StreamedModel, name: str, value: Any) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(model.skeleton.get_submodule(owner), leaf, value)


def _apply_head(model: StreamedModel, hidden: Any) -> Any:
    """The head's forward pass, a few of its rows at a time."""
    vocabulary = len(model.placeholders[model.head_weight])
    logits = torch.empty(*hidden.shape[:-1], vocabulary)
    for start, block in model.blocks(model.head_weight):
        logits[..., start : start + len(block)] = hidden @ as_torch(block).T
    bias = model.skeleton.get_submodule(model.head).bias
    if bias is not None:
        logits.add_(bias)
    return logits


def _compute_buffers(model: StreamedModel) -> None:
    """Fill the buffers that are in no checkpoint, such as rotary frequencies, in the way that transformers does."""
    buffers = model.skeleton.named_buffers(remove_duplicate=False)
    empty = {name: buffer for name, buffer in buffers if buffer.is_meta and name not in model.weights}
    for name, buffer in empty.items():
        blank = math.nan if buffer.is_floating_point() else 0  # NaN shows whether it gets filled
        _assign(model, name, torch.full(buffer.shape, blank, dtype=buffer.dtype))
    for name in empty:
        _initialise_buffer(model, name)


def _initialise_buffer(model: StreamedModel, name: str) -> None:
    """Initialise the modules around a buffer, from its owner outwards, until one of them fills it."""
    path = name.split(".")
    enclosing = [model.skeleton.get_submodule(".".join(path[:depth])) for depth in reversed(range(len(path)))]
    initialiser = next(module for module in enclosing if hasattr(module, "_init_weights"))
    for module in enclosing:
        initialiser._init_weights(module)
        if not model.skeleton.get_buffer(name).isnan().any():
            return
    message = f"Neither {model.title} nor transformers gives {name}."
    raise CannotRunError(message, "Upgrade transformers, or restore the tensor.")
