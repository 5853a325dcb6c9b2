"""transformers' forward pass in float32 over several sequences, with one layer's weights in memory at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import torch

from gptqkit.formats.faults import CannotRunError, CheckpointError
from gptqkit.formats.model import Linear
from gptqkit.formats.workers import Workers
from gptqkit.validators.probe.loading import SparseEmbedding, all_but_layers_loaded, layer_loaded
from gptqkit.validators.probe.lockstep import Lockstep
from gptqkit.validators.probe.parameters import Region, StoredWeight
from gptqkit.validators.probe.skeleton import describe_error
from gptqkit.validators.probe.streamed_model import StreamedModel

Result = TypeVar("Result")


@dataclass(frozen=True)
class Site:
    """Where activations were seen: at a module's output, or at its input."""

    module: str
    is_input: bool = False

    def __str__(self) -> str:
        return f"the input of {self.module}" if self.is_input else self.module


@dataclass
class Trace:
    """One sequence, and the activations that it has met on its way."""

    ids: Sequence[int]
    prompt_length: int  # a server's continuation may follow the prompt
    first_non_finite: Site | None = None
    peak: float = 0.0
    peak_at: Site | None = None

    def note(self, site: Site, activations: Any) -> None:
        """Keep the largest magnitude so far, or the first site with NaN or infinity. Nothing counts after that."""
        if self.first_non_finite or not activations.numel():
            return
        low, high = map(float, torch.aminmax(activations))
        magnitude = max(-low, high)
        if not math.isfinite(high - low):
            self.first_non_finite = site
        elif magnitude > self.peak:
            self.peak = magnitude
            self.peak_at = site


class Watcher(Protocol):
    """Is shown the activations of the packed modules."""

    every_expert: bool  # show each expert all the tokens, not only those routed to it

    def wants(self, length: int) -> bool:
        """Whether to be shown a prompt of this length."""

    def observe(self, length: int, linear: Linear, inputs: Any, outputs: Any) -> None:
        """Take a prompt's length, a packed module, and its inputs and outputs with a row for each token."""


class ForwardPass:
    """One run of a model. All sequences go through a layer before the next is read, so each is read only once."""

    def __init__(self, model: StreamedModel, traces: Sequence[Trace], watcher: Watcher | None = None) -> None:
        self._model = model
        self._traces = traces
        self._watcher = watcher
        self._lockstep = Lockstep()
        self._embedding = SparseEmbedding(model, (token for trace in traces for token in trace.ids))

    def run(self, reduce: Callable[[int, Any], Result], workers: Workers, title: str) -> list[Result]:
        """Run every sequence, and return what `reduce` makes of its index and its logits, [tokens, vocabulary].

        Logits are large, so each sequence's are reduced before the next's are computed.
        """
        model = self._model

        def run_sequence(index: int) -> Result:
            with torch.no_grad():
                return reduce(index, self._logits_of(self._traces[index].ids))

        with ExitStack() as stack:
            advance = stack.enter_context(workers.bar(title, len(model.layers), "layer"))
            stack.enter_context(all_but_layers_loaded(model, self._embedding))
            stack.enter_context(self._hook(model.head, model.skeleton.get_submodule(model.head)))
            for name, layer in model.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._before_layer, name)))
            jobs = [partial(run_sequence, index) for index in range(len(self._traces))]
            return self._lockstep.run(jobs, partial(self._open_layer, advance))

    @property
    def _trace(self) -> Trace:
        """The trace of the sequence that is running now."""
        return self._traces[self._lockstep.current]

    def _logits_of(self, ids: Sequence[int]) -> Any:
        """Call the model on one sequence. The call pauses before each layer."""
        skeleton = self._model.skeleton
        try:
            logits = skeleton(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:  # model code raises what it likes
            message = f"transformers cannot run {self._model.title} ({describe_error(error)})."
            fix = "Check its config.json. The `validate` command does not need to run the model."
            raise CannotRunError(message, fix) from error
        if not self._embedding.was_used or len(logits) != len(ids):
            message = f"{type(skeleton).__name__} does not embed and predict token by token."
            raise CannotRunError(message, "The model cannot be probed. The `validate` command does not need to run it.")
        return logits

    @contextmanager
    def _open_layer(self, advance: Callable[[int], object], name: str) -> Iterator[None]:
        """Load a layer and hook its modules, for as long as the sequences take to pass through it."""
        layer = self._model.layers[name]
        with ExitStack() as stack:
            stack.enter_context(layer_loaded(self._model, name))
            for module_name, module in layer.named_modules(prefix=name):
                stack.enter_context(self._hook(module_name, module))
            stack.enter_context(layer.register_forward_hook(partial(self._after_layer, name)))
            yield
        advance(1)

    def _hook(self, name: str, module: Any) -> AbstractContextManager[Any]:
        """Hook a projection or a stack of experts. Leaving the returned context removes the hook."""
        located = self._model.weights
        weights = located.get(f"{name}.weight")
        gate_up = located.get(f"{name}.gate_up_proj")
        handle: AbstractContextManager[Any] = nullcontext()
        if weights and len(weights[0].tensor.shape) == 2:
            handle = module.register_forward_hook(partial(self._after_projection, name, weights))
        elif self._watcher and gate_up and hasattr(module, "_apply_gate"):
            hook = partial(self._before_experts, self._watcher, [*gate_up, *located[f"{name}.down_proj"]])
            handle = module.register_forward_pre_hook(hook, with_kwargs=True)
        return handle

    # The hooks. torch adds the module, its arguments and, after a call, its output.

    def _before_layer(self, name: str, _layer: Any, _arguments: tuple[Any, ...]) -> None:
        self._lockstep.wait_for(name)

    def _after_layer(self, name: str, _layer: Any, _arguments: tuple[Any, ...], output: Any) -> None:
        self._trace.note(Site(name), _main_output(output))

    def _after_projection(
        self, name: str, weights: list[StoredWeight], _module: Any, arguments: tuple[Any, ...], output: Any
    ) -> None:
        """Note a projection's inputs and outputs, and show the prompt's rows of them to the watcher."""
        if not arguments or not arguments[0].is_floating_point():  # an embedding, which takes ids
            return
        inputs = arguments[0]
        outputs = _main_output(output)
        if len(weights) == 1 and name != self._model.head:  # a tied head is stored under the embedding's name
            name = weights[0].name
        self._trace.note(Site(name, is_input=True), inputs)
        self._trace.note(Site(name), outputs)

        length = self._trace.prompt_length
        if not (self._watcher and self._watcher.wants(length)):
            return
        for weight in weights:
            if weight.linear:
                self._watcher.observe(length, weight.linear, _first_rows(inputs, length), _first_rows(outputs, length))

    def _before_experts(
        self,
        watcher: Watcher,
        weights: list[StoredWeight],
        experts: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        """Show the watcher each expert's projections. The stack is one module, so they are worked out again here."""
        length = self._trace.prompt_length
        if not watcher.wants(length):
            return
        hidden, routing, *_ = (*arguments, *keywords.values())
        for weight in weights:
            region = weight.region
            inputs = hidden[:length]
            if not watcher.every_expert:
                inputs = inputs[(routing[:length] == region.expert).any(-1)]
            if weight.linear is None or not len(inputs):
                continue
            if region.parameter.endswith("down_proj"):
                inputs = _hidden_channels(experts, region, inputs)
            matrix = region.within(self._model.skeleton.get_parameter(region.parameter))
            watcher.observe(length, weight.linear, inputs, inputs @ matrix.T)


def _hidden_channels(experts: Any, down: Region, inputs: Any) -> Any:
    """What one expert of a stack feeds to its down projection."""
    gate_up = inputs @ down.within(experts.gate_up_proj).T
    biases = getattr(experts, "gate_up_proj_bias", None)
    if biases is not None:
        gate_up += biases[down.expert]
    return experts._apply_gate(gate_up)


def _main_output(output: Any) -> Any:
    """Some modules return more after their activations."""
    return output[0] if isinstance(output, tuple | list) else output


def _first_rows(activations: Any, tokens: int) -> Any:
    """The first tokens' activations, as [tokens, features]."""
    return activations.flatten(0, -2)[:tokens]
