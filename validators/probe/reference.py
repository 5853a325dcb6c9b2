"""The reference run: transformers' forward pass in float32, with one decoder layer's weights in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch

from gptqkit.formats.faults import CannotRunError, CheckpointError
from gptqkit.formats.model import Linear
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.lockstep import Lockstep
from gptqkit.validators.probe.weights import Piece, Slot, Weights, as_torch


@dataclass
class Trace:
    """What one sequence met on its way. The first `prompt` tokens are its prompt."""

    ids: Sequence[int]
    prompt: int
    first_non_finite: str | None = None
    peak: float = 0.0
    peak_at: str | None = None


class Watcher(Protocol):
    every_expert: bool  # show each expert all the tokens, not only those routed to it

    def wants(self, length: int) -> bool: ...

    def observe(self, length: int, linear: Linear, activations: Any, results: Any) -> None:
        """Gets a prompt's length, a packed module, and its inputs and outputs with a row for each token."""


def layers_of(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The members of the outermost module lists."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name, child
        else:
            yield from layers_of(child, f"{prefix}{name}.")


class Reference:
    """One run. `finish` gets each sequence's index and its logits, [tokens, vocabulary]."""

    def __init__(
        self,
        weights: Weights,
        traces: Sequence[Trace],
        finish: Callable[[int, Any], None],
        watch: Watcher | None = None,
    ) -> None:
        self._weights, self._module, self._traces = weights, weights.module, traces
        self._finish, self._watch = finish, watch
        self._lockstep = Lockstep()
        self._layers = dict(layers_of(self._module))
        self._embedding, self._head = weights.embedding, weights.head
        self._embedded: set[int] = set()

    def run(self, workers: Workers, title: str) -> None:
        module, weights = self._module, self._weights
        inside = tuple(f"{name}." for name in self._layers)
        large = (f"{self._embedding}.weight", f"{self._head}.weight")
        outer = [name for name in weights.pieces if not name.startswith(inside) and name not in large]
        self._compute_buffers()
        with ExitStack() as stack:
            advance = stack.enter_context(workers.bar(title, len(self._layers), "layer"))
            stack.enter_context(self._loaded({name: weights.read(Slot(name)) for name in outer}))
            stack.enter_context(self._loaded({large[0]: torch.empty(weights.held[large[0]].shape)}))
            stack.enter_context(module.get_input_embeddings().register_forward_pre_hook(self._fill_embedding))
            head = module.get_submodule(self._head)
            head.forward = self._apply_head
            stack.callback(delattr, head, "forward")
            self._hook(stack, self._head, head)
            for name, layer in self._layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._wait, name)))
            jobs = [partial(self._forward, index) for index in range(len(self._traces))]
            self._lockstep.run(jobs, partial(self._opened, advance))

    def _forward(self, index: int) -> None:
        with torch.no_grad():
            try:
                logits = self._module(input_ids=torch.tensor([self._traces[index].ids]), use_cache=False).logits[0]
            except (CheckpointError, OSError, MemoryError):
                raise
            except Exception as error:  # model code raises what it likes
                title, cause = self._weights.model.folder.title, f"{type(error).__name__}: {str(error)[:200]}"
                fix = "Check its config.json. `gptqkit validate` does not need to run the model."
                raise CannotRunError(f"transformers cannot run {title} ({cause}).", fix) from error
            if not self._embedded or len(logits) != len(self._traces[index].ids):
                message = f"{type(self._module).__name__} does not embed and predict token by token."
                raise CannotRunError(message, "It cannot be probed. `gptqkit validate` does not need to run it.")
            self._finish(index, logits)

    def _wait(self, name: str, *_: object) -> None:
        self._lockstep.wait_for(name)

    @contextmanager
    def _opened(self, advance: Callable[[int], object], name: str) -> Iterator[None]:
        layer, weights = self._layers[name], self._weights
        held = (f"{name}.{key}" for key in layer.state_dict())
        with ExitStack() as stack:
            stack.enter_context(self._loaded({key: weights.read(Slot(key)) for key in held if key in weights.pieces}))
            for inner, child in layer.named_modules(prefix=name):
                self._hook(stack, inner, child)
            stack.enter_context(layer.register_forward_hook(lambda _, __, output: self._note(name, output)))
            yield
        advance(1)

    def _put(self, name: str, value: Any) -> None:
        owner, _, leaf = name.rpartition(".")
        setattr(self._module.get_submodule(owner), leaf, value)

    @contextmanager
    def _loaded(self, values: dict[str, Any]) -> Iterator[None]:
        held, put = self._weights.held, self._put
        try:
            for name, value in values.items():
                put(name, torch.nn.Parameter(value, False) if isinstance(held[name], torch.nn.Parameter) else value)
            yield
        finally:
            for name in values:
                put(name, held[name])

    def _compute_buffers(self) -> None:
        """Rotary frequencies and the like are in no checkpoint. transformers fills them in just this way."""
        modules, stored = dict(self._module.named_modules()), self._weights.pieces
        buffers = self._module.named_buffers(remove_duplicate=False)
        empty = {name: value for name, value in buffers if value.is_meta and name not in stored}
        for name, value in empty.items():
            self._put(name, torch.full(value.shape, math.nan if value.is_floating_point() else 0, dtype=value.dtype))
        for name in empty:
            parts = name.split(".")
            outwards = [modules[".".join(parts[:depth])] for depth in reversed(range(len(parts)))]
            model = next(module for module in outwards if hasattr(module, "_init_weights"))
            for module in outwards:
                model._init_weights(module)
                if not self._module.get_buffer(name).isnan().any():
                    break
            else:
                message = f"Neither {self._weights.model.folder.title} nor transformers gives {name}."
                raise CannotRunError(message, "Upgrade transformers, or restore the tensor.")

    def _fill_embedding(self, embedding: Any, inputs: tuple[Any, ...]) -> None:
        """Only the rows of the tokens in use are written, so the system never backs the rest with memory."""
        if lacking := set(inputs[0].flatten().tolist()) - self._embedded:
            # All the prompts' rows at once, to read the table only once.
            lacking |= {token for trace in self._traces for token in trace.ids}
            for tokens, rows in self._weights.embedding_rows(np.array(sorted(lacking))):
                embedding.weight[tokens] = rows
            self._embedded |= lacking

    def _apply_head(self, hidden: Any) -> Any:
        name = f"{self._head}.weight"
        logits = torch.empty(*hidden.shape[:-1], len(self._weights.held[name]))
        for start, block in self._weights.blocks(name):
            logits[..., start : start + len(block)] = hidden @ as_torch(block).T
        bias = self._module.get_submodule(self._head).bias
        return logits if bias is None else logits.add_(bias)

    def _hook(self, stack: ExitStack, name: str, child: Any) -> None:
        pieces = self._weights.pieces
        if (own := pieces.get(f"{name}.weight")) and len(own[0].tensor.shape) == 2:
            stack.enter_context(child.register_forward_hook(partial(self._after_projection, name, own)))
        elif self._watch and (stacked := pieces.get(f"{name}.gate_up_proj")) and hasattr(child, "_apply_gate"):
            watch = partial(self._before_experts, self._watch, [*stacked, *pieces[f"{name}.down_proj"]])
            stack.enter_context(child.register_forward_pre_hook(watch, with_kwargs=True))

    def _after_projection(self, name: str, pieces: list[Piece], _: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if not (inputs and inputs[0].is_floating_point()):
            return
        name = pieces[0].name if len(pieces) == 1 and name != self._head else name
        self._note(f"the input of {name}", inputs[0])
        output = output[0] if isinstance(output, tuple) else output
        self._note(name, output)
        length = self._traces[self._lockstep.current].prompt
        for piece in pieces:
            if self._watch and piece.linear and self._watch.wants(length):
                self._watch.observe(length, piece.linear, *(x.flatten(0, -2)[:length] for x in (inputs[0], output)))

    def _before_experts(
        self, watch: Watcher, pieces: list[Piece], experts: Any, inputs: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        """Stacked experts are one module, so the inputs of each projection are worked out again."""
        length = self._traces[self._lockstep.current].prompt
        if not watch.wants(length):
            return
        hidden, chosen = (value[:length] for value in (*inputs, *named.values())[:2])
        for piece in pieces:
            rows = hidden if watch.every_expert else hidden[(chosen == piece.slot.expert).any(-1)]
            if piece.linear and len(rows):
                if piece.slot.parameter.endswith("down_proj"):
                    rows = experts._apply_gate(rows @ experts.gate_up_proj[piece.slot.expert].T)
                weight = piece.slot.within(self._module.get_parameter(piece.slot.parameter))
                watch.observe(length, piece.linear, rows, rows @ weight.T)

    def _note(self, place: str, output: Any) -> None:
        trace = self._traces[self._lockstep.current]
        values = output[0] if isinstance(output, tuple | list) else output
        if trace.first_non_finite is None and values.numel():
            low, high = map(float, torch.aminmax(values))
            if not math.isfinite(high - low):
                trace.first_non_finite = place
            elif max(-low, high) > trace.peak:
                trace.peak, trace.peak_at = max(-low, high), place
