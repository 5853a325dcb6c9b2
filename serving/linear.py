"""A linear layer: fuse and shard its stored modules, and gather its input where the rows were sorted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers import linear as layers
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import Array
from gptqkit.formats.layer import Layer, Spec, sorting_order
from gptqkit.formats.layouts import exllama, marlin
from gptqkit.serving import packed, plain
from gptqkit.serving.checkpoint import Checkpoint, Module
from gptqkit.serving.inbox import Inbox, log_unpacking, log_widening
from gptqkit.serving.kernels import Install, Kernels, stage_packed, stage_plain
from gptqkit.serving.packed import Window

_USUAL_PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_WITHOUT_PLUGIN = "--for vllm --act-order dense"
_MLP = ("gate_proj", "up_proj", "gate_up_proj", "down_proj", "fc1", "fc2")
# vLLM reorders these modules' outputs as it loads them, in a way that is right only for a dense weight.
_DENSE_ONLY = {"bloom": ("query_key_value",), "llama4": ("qkv_proj",), "llama4_text": ("qkv_proj",)}
_KNOWN_LAYERS = (
    layers.ReplicatedLinear,
    layers.ColumnParallelLinear,
    layers.MergedColumnParallelLinear,
    layers.QKVParallelLinear,
    layers.RowParallelLinear,
    ParallelLMHead,
)


class Slot(NamedTuple):
    """One of a fused layer's outputs, such as k: its stored width, and this rank's columns of it."""

    width: int
    columns: range


def method_for(checkpoint: Checkpoint, layer: Any, prefix: str, fused: Mapping[str, Sequence[str]]) -> Any:
    if not isinstance(layer, layers.LinearBase | ParallelLMHead):
        return None
    leaf = roles.leaf(prefix)
    leaves = fused[leaf] if len(fused.get(leaf, ())) > 1 else _USUAL_PARTS.get(leaf, ())
    parts = [roles.sibling(prefix, part) for part in leaves]
    is_packed = [checkpoint.stored_name(part) is not None for part in parts]
    if any(is_packed) and not all(is_packed):
        raise checkpoint.refusal(prefix, "vLLM joins modules here of which only some are packed.", "--for vllm+gptqkit")
    if not any(is_packed) and checkpoint.stored_name(prefix) is None:
        return None if isinstance(layer, ParallelLMHead) else layers.UnquantizedLinearMethod()
    if leaf in _DENSE_ONLY.get(checkpoint.model_type, ()) and not prefix.startswith("vision"):
        raise checkpoint.refusal(prefix, "vLLM reorders this module's outputs wrongly if it is packed.", "--to dense")
    if not any(type(layer).weight_loader is known.weight_loader for known in _KNOWN_LAYERS):
        raise checkpoint.refusal(prefix, f"The plugin cannot shard a {type(layer).__name__}.", _WITHOUT_PLUGIN)
    return GptqkitLinearMethod(checkpoint, prefix, parts if any(is_packed) else [prefix])


def _slots(layer: Any, widths: Sequence[int], outputs: int) -> list[Slot]:
    if isinstance(layer, ParallelLMHead):
        bounds = layer.shard_indices
        return [Slot(layer.org_vocab_size, range(bounds.org_vocab_start_index, bounds.org_vocab_end_index))]
    ranks, rank = (1, 0) if sum(widths) == outputs else (layer.tp_size, layer.tp_rank)
    # With fewer kv heads than ranks, neighbouring ranks hold the same k and v.
    copies = [1, *[getattr(layer, "num_kv_head_replicas", 1)] * (len(widths) - 1)]
    return [
        Slot(width * ranks // copy, range(rank // copy * width, (rank // copy + 1) * width))
        for width, copy in zip(widths, copies, strict=True)
    ]


class GptqkitLinearMethod(layers.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, checkpoint: Checkpoint, prefix: str, parts: Sequence[str]) -> None:
        self._checkpoint, self._prefix, self._parts = checkpoint, prefix, parts
        self._arrived: dict[tuple[int, ...], dict[str, Array]] = {}  # by the slots that a module fills
        self._install: Install | None = None
        self._order: Array | None = None
        self.kernel: Any = None
        self.gathers_across_ranks = False

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: Any,
        **_: Any,
    ) -> None:
        first = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        self._rows, self._inputs = range(first, first + input_size_per_partition), input_size
        self._slots, self._outputs = _slots(layer, output_partition_sizes, output_size), sum(output_partition_sizes)
        self._tp_flag = f" --tp {layer.tp_size}" if layer.tp_size > 1 else ""
        self._kernels = Kernels((input_size, output_size), params_dtype)
        self._inbox = Inbox(self._checkpoint, layer, self._prefix, params_dtype)
        suffixes = {suffix: part for name in self._parts for suffix, part in self._checkpoint.suffixes(name).items()}
        self._inbox.open(suffixes, self._receive)

    def _name(self, slots: tuple[int, ...]) -> str:
        if len(slots) == len(self._slots):
            return self._prefix
        # Where there are fewer stored modules than slots, the first one fills several.
        return self._parts[max(0, slots[0] + len(self._parts) - len(self._slots))]

    def _receive(self, suffix: str, tensor: Any, shard_id: Any = None) -> None:
        if shard_id is None:
            slots = tuple(range(len(self._slots)))
        elif isinstance(shard_id, str):
            slots = ("qkv".index(shard_id),)
        else:
            slots = shard_id if isinstance(shard_id, tuple) else (shard_id,)
        name = f"{self._name(slots)}.{suffix}"
        if self.kernel is not None or suffix in self._arrived.setdefault(slots, {}):
            raise self._checkpoint.surplus(name)
        self._arrived[slots][suffix] = self._inbox.array(name, tensor)
        # Cutting now means that a rank never holds much more than its own share of the model.
        if not self._empty_slots() and all(
            self._checkpoint.is_complete(self._name(slots), tensors) for slots, tensors in self._arrived.items()
        ):
            self._prepare()

    def _empty_slots(self) -> list[int]:
        filled = {slot for slots in self._arrived for slot in slots}
        return [index for index, slot in enumerate(self._slots) if slot.width and index not in filled]

    def _pieces(self) -> list[tuple[Module, Window]]:
        """This rank's share of each slot, in order."""
        if empty := self._empty_slots():
            raise self._checkpoint.damaged(self._name((empty[0],)), "The checkpoint has no packed tensors for it.")
        pieces = []
        for slots in sorted(self._arrived):
            module, start = self._checkpoint.read(self._name(slots), self._arrived.pop(slots)), 0
            for width, columns in (self._slots[slot] for slot in slots):
                pieces.append((module, Window(self._rows, range(start + columns.start, start + columns.stop))))
                start += width
            if (module.spec.inputs, module.spec.outputs) != (self._inputs, start):
                sizes = f"{module.spec.inputs} x {module.spec.outputs}, but the model needs {self._inputs} x {start}"
                raise self._checkpoint.damaged(module.name, f"Its inputs and outputs are {sizes}.")
        return pieces

    def _prepare(self) -> None:
        pieces = self._pieces()
        first = pieces[0][0]
        for module, _ in pieces:
            if (module.spec.bits, module.spec.group_size) != (first.spec.bits, first.spec.group_size):
                cause = f"vLLM joins it with {first.name}, which has other bits or another group size."
                raise self._checkpoint.refusal(module.name, cause, f"--for vllm+gptqkit{self._tp_flag}")
            if not np.array_equal(module.g_idx, first.g_idx):
                raise self._checkpoint.disagreement(module.name, first.name, self._tp_flag)
        if first.codec and self._prepare_packed(pieces):
            order = first.parts.get("g_idx")
        else:
            self._prepare_plain(pieces)
            order = sorting_order(first.g_idx) if first.spec.act_order else None
        if order is not None:
            self._order = order[self._rows.start : self._rows.stop]
            self.gathers_across_ranks = len(self._rows) != self._inputs

    def _prepare_packed(self, pieces: Sequence[tuple[Module, Window]]) -> bool:
        first = pieces[0][0]
        assert first.codec is not None
        codec, spec = first.codec, packed.shard_spec(first.spec, len(self._rows), self._outputs)
        kernel = self._kernels.own(codec, spec)
        alike = all(
            (module.codec, module.spec.symmetric) == (codec, spec.symmetric)
            and np.array_equal(module.parts.get("g_idx", ()), first.parts.get("g_idx", ()))
            for module, _ in pieces
        )
        sliceable = sum(len(window.outputs) for _, window in pieces) == self._outputs and all(
            packed.can_cut(codec, module.spec, window, is_last=position == len(pieces))
            for position, (module, window) in enumerate(pieces, 1)
        )
        if kernel is None or not alike or not sliceable:
            absent = f"the {codec.name} kernel cannot run them here"
            log_unpacking(absent if kernel is None else f"their {codec.name} tensors cannot be cut or joined as needed")
            return False
        cuts = [packed.cut(codec, module.spec, module.parts, window) for module, window in pieces]
        parts = packed.join(marlin.LINEAR if codec is marlin.ORIGINAL else codec, spec, cuts)
        self.kernel, self._install = kernel, stage_packed(self._inbox, kernel, parts)
        return True

    def _prepare_plain(self, pieces: Sequence[tuple[Module, Window]]) -> None:
        first, inputs = pieces[0][0], len(self._rows)
        stored = packed.shard_spec(first.spec, inputs, self._outputs).group_size
        size = -1 if stored == -1 else plain.kernel_group_size(stored, inputs) or -(first.spec.groups == 1)
        if not size or inputs % 8 or self._outputs % (4 if first.spec.bits == 8 else 8):
            cause = f"No kernel takes a rank's {inputs} x {self._outputs} in groups of {stored}."
            paddable = roles.leaf(first.name) in _MLP and (stored == -1 or stored % 32 == 0)
            ways = [f"--for vllm+gptqkit{self._tp_flag}"] if paddable else []
            raise self._checkpoint.refusal(first.name, cause, *ways, "--to dense")
        shard = plain.join([plain.cut(module.layer(), window, size) for module, window in pieces], self._outputs)
        if shard.bits == 8 and shard.zeros is not None:
            self._prepare_asymmetric_bytes(first.name, shard, size)
            return
        for bits in (4, 8) if shard.bits <= 4 else (8,):
            symmetric = shard.zeros is None or bits > shard.bits
            spec = Spec(bits, inputs, self._outputs, size, shard.scales.dtype, symmetric)
            if (symmetric or plain.zeros_fit(shard)) and (kernel := self._kernels.chosen(spec)):
                if bits > shard.bits:
                    log_widening(shard.bits, bits)
                    shard = plain.widen(shard, bits)
                self.kernel, self._install = kernel, stage_plain(self._inbox, kernel, shard, spec)
                return
        cause = f"vLLM has no kernel here for a rank's {inputs} x {self._outputs} at {shard.bits} bits."
        raise self._checkpoint.refusal(first.name, cause, "--to dense")

    def _prepare_asymmetric_bytes(self, name: str, shard: Layer, group_size: int) -> None:
        """Eight bits cannot be widened, and only the exllama kernel takes their zero points."""
        spec = Spec(8, shard.inputs, shard.outputs, group_size, shard.scales.dtype, symmetric=False)
        kernel = self._kernels.own(exllama.CODEC, spec)
        if kernel is None:
            cause = "It is asymmetric at 8 bits, which only the exllama kernel takes: on a GPU, with `--dtype float16`."
            raise self._checkpoint.refusal(name, cause, "--to dense")
        if not shard.zero_points().all():
            cause = "It is asymmetric at 8 bits, which only the exllama kernel takes, but has a zero point of 0."
            raise self._checkpoint.refusal(name, cause, f"--to exllama{self._tp_flag}")
        self.kernel, self._install = kernel, stage_packed(self._inbox, kernel, exllama.CODEC.pack(shard, spec))

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.kernel is None:
            self._prepare()
        install, self._install = self._install, None
        if install is None:
            return
        self._inbox.close()
        order = None if self._order is None else self._inbox.tensor(self._order)
        layer.register_buffer("input_order", order, persistent=False)
        # A bias that the model adds by itself must not be put in Marlin's order.
        kept = layer.bias if getattr(layer, "skip_bias_add", False) else None
        if kept is not None:
            layer.bias = None
        install(layer)
        if kept is not None:
            layer.bias = kept

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        if self.gathers_across_ranks:
            x = tensor_model_parallel_all_gather(x.contiguous(), dim=-1)
        if layer.input_order is not None:
            x = x.index_select(-1, layer.input_order)
        return self.kernel.apply_weights(layer, x, bias)
