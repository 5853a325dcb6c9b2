"""transformers' own model with no storage, and where in the checkpoint each of its parameters comes from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from gptqkit.formats.architectures import roles
from gptqkit.formats.architectures.meta_model import installed_transformers_knows, meta_module
from gptqkit.formats.containers.json_file import as_int
from gptqkit.formats.dequantize import Dequantizer
from gptqkit.formats.dtypes import BFLOAT16, FLOAT32, Array, is_float
from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.layouts.dense import dense_weight
from gptqkit.formats.model import Linear, Model
from gptqkit.formats.tensor import StoredTensor, Tensor, row_ranges

_STILL_WORKS = "`gptqkit validate`, `convert` and `verify` do not need it."
_HALVES = ("gate_proj", "up_proj")
_HALF_OF = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}
_FEWEST_ROWS, _ROWS_SAMPLED = 16, 256


class Slot(NamedTuple):
    """A parameter, or the part of it that one stored module fills: one expert, or the gate (0) or up (1) half.

    `transposed` is for stacked experts that the model holds inputs first, as Llama 4 does.
    """

    parameter: str
    expert: int | None = None
    half: int | None = None
    transposed: bool = False

    def within(self, whole: Any) -> Any:
        part = whole if self.expert is None else whole[self.expert]
        part = part.T if self.transposed else part
        return part if self.half is None else part.chunk(2)[self.half]


class Piece(NamedTuple):
    slot: Slot
    name: str  # as stored, without `.weight`
    tensor: Tensor
    linear: Linear | None


def as_torch(values: Array) -> Any:
    """Floats become float32. torch widens them several times quicker than NumPy."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).float()
    return torch.from_numpy(values).float() if is_float(values.dtype) else torch.from_numpy(values)


def _experts_transposed(experts: Any) -> bool | None:
    """None where it is not known that the gate half comes whole before the up half."""
    if type(experts).__name__ == "Llama4TextExperts":
        return True
    return bool(experts.is_transposed) if getattr(experts, "is_concatenated", False) else None


def skeleton(model: Model) -> Any:
    """Raises CannotRunError unless transformers itself has code for the model."""
    title, kind = model.folder.title, model.model_type
    if model.config.is_empty:
        raise CannotRunError(f"{title} has no config.json, so it cannot be run.", "Put the model's own beside it.")
    remote = CannotRunError(f"{title} needs its own code (`auto_map`), which gptqkit never runs.", _STILL_WORKS)
    if not installed_transformers_knows(kind):
        unknown = f"The installed transformers does not know the model_type {kind!r} of {title}."
        raise remote if model.config.has_remote_code else CannotRunError(unknown, f"Upgrade it. {_STILL_WORKS}")
    try:
        module = meta_module(model.config.to_json() | {"dtype": "float32", "torch_dtype": "float32"})
    except Exception as error:  # model code raises what it likes on a config that it dislikes
        message = f"transformers cannot build {title} ({type(error).__name__}: {str(error)[:200]})."
        raise remote if model.config.has_remote_code else CannotRunError(message, _STILL_WORKS) from error
    if module.get_output_embeddings() is None or module.config.is_encoder_decoder or not module.can_generate():
        raise CannotRunError(f"{title} is a {type(module).__name__}, not a causal language model.", _STILL_WORKS)
    if getattr(module.config.get_text_config(), "attn_logit_softcapping", None):
        module.set_attn_implementation("eager")  # the fused attention leaves the cap out
    module.set_experts_implementation("eager")
    return module.float().eval().requires_grad_(False)


class Weights:
    """`pieces` has every parameter and stored buffer of `module`. Raises CannotRunError if one has no source."""

    def __init__(self, model: Model, module: Any) -> None:
        self.model, self.module = model, module
        self._stored: dict[str, tuple[str, Tensor, Linear | None]] = {
            self.key(name): (name.removesuffix(".weight"), tensor, None) for name, tensor in model.tensors.items()
        }
        for name, linear in model.linears.items():
            self._stored[self.key(f"{name}.weight")] = name, dense_weight(linear, FLOAT32, model.model_type), linear
        names = {child: name for name, child in module.named_modules()}
        self.embedding, self.head = names[module.get_input_embeddings()], names[module.get_output_embeddings()]
        self.held = module.state_dict(keep_vars=True)
        aliases: dict[int, list[str]] = {}
        for name, value in self.held.items():
            aliases.setdefault(id(value), []).append(name)
        self.pieces: dict[str, list[Piece]] = {}
        for name, value in self.held.items():
            pieces = next(filter(None, (self._find(name, alias) for alias in (name, *aliases[id(value)]))), [])
            pieces = pieces or self._find(name, self._saved_names.get(id(value), name))
            if pieces or isinstance(value, torch.nn.Parameter):
                self._check(name, value, pieces)
                self.pieces[name] = pieces

    @property
    def vocabulary(self) -> int:
        return int(self.module.get_input_embeddings().weight.shape[0])

    @property
    def longest_input(self) -> int | None:
        config = self.module.config.get_text_config()
        stated = (as_int(getattr(config, key, None)) for key in ("max_position_embeddings", "max_seq_len"))
        return next((limit for limit in stated if limit and limit > 0), None)

    @property
    def unused(self) -> list[str]:
        """Packed modules that the model has no place for."""
        used = {piece.name for pieces in self.pieces.values() for piece in pieces}
        return [name for name in self.model.linears if name not in used]

    def embedding_is_noise(self, tokens: Sequence[int]) -> bool:
        """Whether these rows are as unrelated as freshly initialised ones. Quantizers leave the embedding alone."""
        sample = np.unique(tokens)[:_ROWS_SAMPLED]
        rows = torch.nn.functional.normalize(torch.cat([rows for _, rows in self.embedding_rows(sample)]))
        cosines = (rows @ rows.T)[~torch.eye(len(rows), dtype=torch.bool)]
        # Independent rows give 1, and SmolLM2's give over 100.
        return len(rows) < _FEWEST_ROWS or float(cosines.square().mean()) * rows.shape[1] < 1.5

    def embedding_rows(self, tokens: Array) -> Iterator[tuple[Any, Any]]:
        """Some of `tokens` at a time, with their rows."""
        for start, block in self.blocks(f"{self.embedding}.weight"):
            inside = tokens[(tokens >= start) & (tokens < start + len(block))]
            yield torch.from_numpy(inside), as_torch(block[inside - start])

    def key(self, name: str) -> str:
        """One spelling for the names of one tensor."""
        return roles.standard_name(self.model.model_type, name).removeprefix(f"{self.module.base_model_prefix}.")

    @cached_property
    def _saved_names(self) -> dict[int, str]:
        """For the parameters that transformers renames as it loads them."""
        from transformers.core_model_loading import revert_weight_conversion

        return {id(value): name for name, value in revert_weight_conversion(self.module, dict(self.held)).items()}

    def _find(self, parameter: str, name: str) -> list[Piece]:
        if whole := self._stored.get(self.key(name)):
            return [Piece(Slot(parameter), *whole)]
        for wanted in self._splittings(parameter, name):
            found = [(slot, self._stored.get(self.key(stored))) for slot, stored in wanted.items()]
            if found and all(stored for _, stored in found):
                return [Piece(slot, *stored) for slot, stored in found if stored]
        return []

    def _splittings(self, parameter: str, name: str) -> Iterator[dict[Slot, str]]:
        """The ways in which checkpoints store a parameter as several modules."""
        owner, _, leaf = name.rpartition(".")
        value, holder = self.held[parameter], self.module.get_submodule(parameter.rpartition(".")[0])
        if roles.leaf(owner) == "gate_up_proj":
            yield {Slot(parameter, None, half): f"{roles.sibling(owner, x)}.{leaf}" for half, x in enumerate(_HALVES)}
        elif value.dim() == 3 and (transposed := _experts_transposed(holder)) is not None:
            experts = range(len(value))
            yield {Slot(parameter, expert, None, transposed): f"{owner}.{expert}.{leaf}.weight" for expert in experts}
            if leaf == "gate_up_proj":
                yield {
                    Slot(parameter, expert, half, transposed): f"{owner}.{expert}.{part}.weight"
                    for expert in experts
                    for half, part in enumerate(_HALVES)
                }
            yield self._saved_experts(parameter, transposed)

    def _saved_experts(self, parameter: str, transposed: bool) -> dict[Slot, str]:
        """The names under which transformers itself would save these stacked experts one by one."""
        from transformers.core_model_loading import revert_weight_conversion

        value, slots = self.held[parameter], {}
        for name in revert_weight_conversion(self.module, {parameter: value}):
            if expert := roles.expert_of(name.removesuffix(".weight")):
                half = _HALF_OF.get(expert.projection) if parameter.endswith("gate_up_proj") else None
                slots[Slot(parameter, expert.number, half, transposed)] = name
        return slots if sum(slot.within(value).numel() for slot in slots) == value.numel() else {}

    def _check(self, name: str, value: Any, pieces: list[Piece]) -> None:
        title, fix = self.model.folder.title, "Run `gptqkit validate` on it. If it passes, it cannot be probed."
        if not pieces:
            raise CannotRunError(f"{title} has no tensor for {name}, which transformers' model needs.", fix)
        for piece in pieces:
            needed = list(piece.slot.within(value).shape)
            if list(piece.tensor.shape) != needed:
                message = f"{piece.name} of {title} is {list(piece.tensor.shape)}, but transformers needs {needed}."
                raise CannotRunError(message, fix, piece.tensor.file)

    def read(self, slot: Slot) -> Any:
        """Exact float32 values, however the checkpoint divides the parameter."""
        pieces = [
            piece
            for piece in self.pieces[slot.parameter]
            if (None in (slot.expert, piece.slot.expert) or slot.expert == piece.slot.expert)
            and (None in (slot.half, piece.slot.half) or slot.half == piece.slot.half)
        ]
        first = pieces[0]
        if len(pieces) == 1:
            values = self._values(first, slot.expert if first.slot.expert is None else None)
            half = slot.half if first.slot.half is None else None
            return Slot(slot.parameter, None, half, slot.transposed != first.slot.transposed).within(values)
        whole = torch.empty(slot.within(self.held[slot.parameter]).shape)
        for piece in pieces:
            place = piece.slot if slot.expert is None else Slot(slot.parameter, None, piece.slot.half)
            place.within(whole).copy_(self._values(piece))
        return whole

    def _values(self, piece: Piece, expert: int | None = None) -> Any:
        if piece.linear:
            values = as_torch(Dequantizer(piece.linear.layer()).window())
            return values if roles.stores_inputs_first(self.model.model_type, piece.name) else values.T
        if expert is None:
            return as_torch(piece.tensor.read()).reshape(piece.tensor.shape)
        if isinstance(piece.tensor, StoredTensor):
            return as_torch(piece.tensor.rows(expert, expert + 1)[0])
        return as_torch(piece.tensor.read()[expert])

    def blocks(self, parameter: str) -> Iterator[tuple[int, Array]]:
        """A few rows at a time, each with its first row's number: a vocabulary's worth can outweigh a layer."""
        tensor = self.pieces[parameter][0].tensor
        return zip((start for start, _ in row_ranges(tensor.shape)), tensor.blocks(), strict=True)
