"""transformers' model with no storage of its own, whose parameters are read from a checkpoint on demand."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.containers.json_file import as_int
from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import BFLOAT16, Array, is_float
from gptqkit.formats.layouts.packed_embedding import has_tokens_as_inputs
from gptqkit.formats.model import Model
from gptqkit.formats.tensor import StoredTensor, row_ranges
from gptqkit.validators.probe.parameters import Region, StoredWeight, locate_weights

_FEWEST_ROWS_JUDGED = 16
_ROWS_SAMPLED = 256
_PER_LAYER_EMBEDDING = "embed_tokens_per_layer"  # Gemma's second table of tokens, often larger than the first
# The mean square cosine of two rows, times their width. Independent rows give 1, and SmolLM2's give over 100.
_MOST_LIKENESS_OF_NOISE = 1.5


def as_torch(values: Array) -> Any:
    """An array as a tensor, with floats as float32. torch widens them several times quicker than NumPy."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).float()
    if is_float(values.dtype):
        return torch.from_numpy(values).float()
    return torch.from_numpy(values)


class StreamedModel:
    """A skeleton joined to the checkpoint that fills it. Raises CannotRunError if a parameter has no weights."""

    def __init__(self, stored: Model, skeleton: Any) -> None:
        self.stored = stored
        self.skeleton = skeleton
        self.title = stored.folder.title
        # The skeleton's tensors on the meta device, by parameter: shapes without values.
        self.placeholders: dict[str, Any] = skeleton.state_dict(keep_vars=True)
        self.weights = locate_weights(stored, skeleton, self.placeholders)
        self.layers = dict(_members_of_outermost_lists(skeleton))
        self._layer_prefixes = tuple(f"{name}." for name in self.layers)
        module_names = {module: name for name, module in skeleton.named_modules()}
        self.head: str = module_names[skeleton.get_output_embeddings()]
        self.head_weight = f"{self.head}.weight"
        self.embedding_weight = f"{module_names[skeleton.get_input_embeddings()]}.weight"
        per_layer = [name for name in self.weights if name.endswith(f".{_PER_LAYER_EMBEDDING}.weight")]
        self.token_tables = (self.embedding_weight, *per_layer)  # the parameters with a row for each token

    @property
    def vocabulary(self) -> int:
        return int(self.skeleton.get_input_embeddings().weight.shape[0])

    @property
    def longest_input(self) -> int | None:
        """The most tokens that the model takes, if its config says."""
        config = self.skeleton.config.get_text_config()
        for key in ("max_position_embeddings", "max_seq_len"):
            limit = as_int(getattr(config, key, None))
            if limit and limit > 0:
                return limit
        return None

    def is_in_a_layer(self, parameter: str) -> bool:
        return parameter.startswith(self._layer_prefixes)

    def all_weights(self) -> Iterator[StoredWeight]:
        for weights in self.weights.values():
            yield from weights

    def unused_modules(self) -> list[str]:
        """The packed modules that the skeleton has no place for."""
        used = {weight.name for weight in self.all_weights()}
        return [name for name in self.stored.linears if name not in used]

    def embedding_is_noise(self, tokens: Sequence[int]) -> bool:
        """Whether these rows are as unrelated as freshly initialised ones. Quantizers leave the embedding alone."""
        sample = np.unique(tokens)[:_ROWS_SAMPLED]
        rows = torch.cat([rows for _, rows in self.rows_of(self.embedding_weight, sample)])
        if len(rows) < _FEWEST_ROWS_JUDGED:
            return True
        directions = torch.nn.functional.normalize(rows)
        off_diagonal = ~torch.eye(len(rows), dtype=torch.bool)
        cosines = (directions @ directions.T)[off_diagonal]
        width = int(rows.shape[1])
        return float(cosines.square().mean()) * width < _MOST_LIKENESS_OF_NOISE

    def rows_of(self, table: str, tokens: Array) -> Iterator[tuple[Any, Any]]:
        """Some of `tokens` at a time, with their rows of one of the `token_tables`."""
        for start, block in self.blocks(table):
            inside = tokens[(tokens >= start) & (tokens < start + len(block))]
            yield torch.from_numpy(inside), as_torch(block[inside - start])

    def blocks(self, parameter: str) -> Iterator[tuple[int, Array]]:
        """A few rows at a time, each with its first row's number: a vocabulary's worth can outweigh a layer."""
        tensor = self.weights[parameter][0].tensor
        starts = (start for start, _ in row_ranges(tensor.shape))
        return zip(starts, tensor.blocks(), strict=True)

    def read(self, region: Region) -> Any:
        """A region's exact float32 values, however the checkpoint divides the parameter."""
        weights = [weight for weight in self.weights[region.parameter] if region.overlaps(weight.region)]
        if len(weights) == 1:
            return self._cut_from(weights[0], region)
        return self._joined_from(weights, region)

    def read_matrix(self, region: Region, module: str) -> Any:
        """The region that `module` fills, as [N, K]."""
        values = self.read(region)
        return values.T if roles.stores_inputs_first(self.stored.decoder_type, module) else values

    def _cut_from(self, weight: StoredWeight, region: Region) -> Any:
        """A region that lies within one stored weight. Only the cuts that the checkpoint has not made remain."""
        expert = region.expert if weight.region.expert is None else None
        half = region.half if weight.region.half is None else None
        remaining = region._replace(expert=None, half=half, transposed=region.transposed != weight.region.transposed)
        values = self._values(weight, expert)
        return remaining.within(values.mT if weight.swapped else values)

    def _joined_from(self, weights: list[StoredWeight], region: Region) -> Any:
        """A region that several stored weights fill."""
        joined = torch.empty(region.within(self.placeholders[region.parameter]).shape)
        for weight in weights:
            place = weight.region
            if region.expert is not None:  # `joined` is that one expert, already turned
                place = place._replace(expert=None, transposed=False)
            place.within(joined).copy_(self._values(weight))
        return joined

    def _values(self, weight: StoredWeight, expert: int | None = None) -> Any:
        """A stored weight, or one expert of it, in the orientation that transformers stores."""
        if weight.linear:
            inputs_first = as_torch(Dequantizer(weight.linear.layer()).window())
            is_embedding = has_tokens_as_inputs(self.stored, weight.name)
            if is_embedding or roles.stores_inputs_first(self.stored.decoder_type, weight.name):
                return inputs_first
            return inputs_first.T
        tensor = weight.tensor
        if expert is None:
            return as_torch(tensor.read()).reshape(tensor.shape)
        if isinstance(tensor, StoredTensor):
            return as_torch(tensor.rows(expert, expert + 1)[0])
        return as_torch(tensor.read()[expert])


def _members_of_outermost_lists(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A model's layers by name. Every architecture keeps them in module lists, under names of its own."""
    for name, child in module.named_children():
        if isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _members_of_outermost_lists(child, f"{prefix}{name}.")
