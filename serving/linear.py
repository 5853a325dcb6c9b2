"""A linear layer: collect its stored modules, find this rank's share, and gather its input where rows were sorted."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers import linear as layers
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from gptqkit.formats.architectures import roles
from gptqkit.formats.dtypes import Array
from gptqkit.formats.kernels import plugin
from gptqkit.serving.checkpoint import Checkpoint
from gptqkit.serving.errors import FOR_PLUGIN, TO_DENSE, WITHOUT_PLUGIN
from gptqkit.serving.fusing import Fuser, Piece, StagedLayer
from gptqkit.serving.kernels import KernelFinder
from gptqkit.serving.packed import Window
from gptqkit.serving.receiver import TensorReceiver
from gptqkit.serving.reloading import forbid_reloading

_USUAL_MEMBERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_KNOWN_LAYERS = (
    layers.ReplicatedLinear,
    layers.ColumnParallelLinear,
    layers.MergedColumnParallelLinear,
    layers.QKVParallelLinear,
    layers.RowParallelLinear,
    ParallelLMHead,
)

Filled: TypeAlias = tuple[int, ...]  # the output partitions that one stored module fills


class OutputPartition(NamedTuple):
    """One of a fused layer's outputs, such as k: its stored width, and this rank's columns of it."""

    width: int
    columns: range


def method_for(checkpoint: Checkpoint, layer: Any, prefix: str, fused: Mapping[str, Sequence[str]]) -> Any:
    """The method for a layer: ours if it is packed, and otherwise vLLM's own. `fused` is the model's fused layers."""
    if not isinstance(layer, layers.LinearBase | ParallelLMHead):
        return None
    modules = _packed_modules(checkpoint, prefix, fused)
    if not modules:
        return None if isinstance(layer, ParallelLMHead) else layers.UnquantizedLinearMethod()
    if plugin.must_stay_dense(checkpoint.model_type, prefix):
        cause = "vLLM reorders the outputs of this module wrongly when they are packed."
        raise checkpoint.errors.refusal(prefix, cause, FOR_PLUGIN, TO_DENSE)
    if not any(type(layer).weight_loader is known.weight_loader for known in _KNOWN_LAYERS):
        raise checkpoint.errors.refusal(prefix, f"The plugin cannot shard a {type(layer).__name__}.", WITHOUT_PLUGIN)
    return GptqkitLinearMethod(checkpoint, prefix, modules)


def _packed_modules(checkpoint: Checkpoint, prefix: str, fused: Mapping[str, Sequence[str]]) -> list[str]:
    """The stored modules that make up a layer: its members, or itself if it is stored whole. Empty if it is dense."""
    leaves = fused.get(roles.leaf(prefix), ())
    if len(leaves) <= 1:
        leaves = _USUAL_MEMBERS.get(roles.leaf(prefix), ())
    members = [roles.sibling(prefix, leaf) for leaf in leaves]
    packed = [member for member in members if checkpoint.stored_name(member) is not None]
    if not packed:
        return [] if checkpoint.stored_name(prefix) is None else [prefix]
    if packed != members:
        raise checkpoint.errors.refusal(prefix, "vLLM joins modules here of which only some are packed.", FOR_PLUGIN)
    return members


def _output_partitions(layer: Any, rank_widths: Sequence[int], outputs: int) -> list[OutputPartition]:
    """Where this rank's outputs lie in the stored modules. `outputs` counts those of all ranks."""
    if isinstance(layer, ParallelLMHead):
        bounds = layer.shard_indices
        return [OutputPartition(layer.org_vocab_size, range(bounds.org_vocab_start_index, bounds.org_vocab_end_index))]
    ranks = layer.tp_size
    rank = layer.tp_rank
    if sum(rank_widths) == outputs:  # every rank has them all
        ranks = 1
        rank = 0
    partitions = []
    for index, width in enumerate(rank_widths):
        # With fewer kv heads than ranks, neighbouring ranks hold the same k and v.
        copies = 1 if index == 0 else getattr(layer, "num_kv_head_replicas", 1)
        start = rank // copies * width
        partitions.append(OutputPartition(width * ranks // copies, range(start, start + width)))
    return partitions


class GptqkitLinearMethod(layers.LinearMethodBase):  # type: ignore[misc]
    """Loads and runs one packed layer. vLLM calls the public methods in the order given."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, modules: Sequence[str]) -> None:
        self.kernel: Any = None
        self.gathers_across_ranks = False
        self._checkpoint = checkpoint
        self._prefix = prefix
        self._modules = modules
        self._arrived: dict[Filled, dict[str, Array]] = {}  # each module's tensors, by suffix
        self._staged: StagedLayer | None = None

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
        """Note this rank's share, and wait for the stored tensors."""
        first_row = 0 if input_size_per_partition == input_size else layer.tp_rank * input_size_per_partition
        self._rows = range(first_row, first_row + input_size_per_partition)
        self._inputs = input_size
        self._partitions = _output_partitions(layer, output_partition_sizes, output_size)
        self._receiver = TensorReceiver(self._checkpoint.errors, layer, self._prefix, params_dtype)
        self._fuser = Fuser(
            errors=self._checkpoint.errors,
            receiver=self._receiver,
            kernels=KernelFinder((input_size, output_size), params_dtype),
            inputs=input_size_per_partition,
            outputs=sum(output_partition_sizes),
            tp_size=layer.tp_size,
        )
        parts_by_suffix: dict[str, str] = {}
        for module in self._modules:
            parts_by_suffix |= self._checkpoint.parts_by_suffix(module)
        self._receiver.expect(parts_by_suffix, self._receive)

    def _receive(self, suffix: str, tensor: Any, shard_id: Any = None) -> None:
        """Keep one tensor from vLLM's loader."""
        filled = self._filled_by(shard_id)
        name = f"{self._module_name(filled)}.{suffix}"
        tensors = self._arrived.setdefault(filled, {})
        if self.kernel is not None or suffix in tensors:
            raise self._checkpoint.errors.surplus(name)
        tensors[suffix] = self._receiver.to_array(name, tensor)
        # Cutting now means that a rank never holds much more than its own share of the model.
        if self._has_everything():
            self._stage()

    def _filled_by(self, shard_id: Any) -> Filled:
        """Read vLLM's `shard_id`: None for all the partitions, "q", "k" or "v", a number, or several."""
        if shard_id is None:
            return tuple(range(len(self._partitions)))
        if isinstance(shard_id, str):
            return ("qkv".index(shard_id),)
        return shard_id if isinstance(shard_id, tuple) else (shard_id,)

    def _module_name(self, filled: Filled) -> str:
        if len(filled) == len(self._partitions):
            return self._prefix
        # Where there are fewer stored modules than partitions, the first one fills several.
        spare = len(self._partitions) - len(self._modules)
        return self._modules[max(0, filled[0] - spare)]

    def _empty_partitions(self) -> list[int]:
        begun = {index for filled in self._arrived for index in filled}
        return [index for index, partition in enumerate(self._partitions) if partition.width and index not in begun]

    def _has_everything(self) -> bool:
        if self._empty_partitions():
            return False
        is_complete = self._checkpoint.is_complete
        return all(is_complete(self._module_name(filled), tensors) for filled, tensors in self._arrived.items())

    def _stage(self) -> None:
        """Find the kernel, and move this rank's share to the device."""
        if empty := self._empty_partitions():
            name = self._module_name((empty[0],))
            raise self._checkpoint.errors.damaged(name, "The checkpoint has no packed tensors for the module.")
        pieces = []
        for filled in sorted(self._arrived):
            pieces += self._pieces(filled, self._arrived.pop(filled))
        self._staged = self._fuser.stage(pieces)
        self.kernel = self._staged.kernel
        # Sorted rows draw on every rank's inputs.
        self.gathers_across_ranks = self._staged.input_order is not None and len(self._rows) != self._inputs

    def _pieces(self, filled: Filled, tensors: Mapping[str, Array]) -> list[Piece]:
        """This rank's share of each partition that a module fills."""
        module = self._checkpoint.read(self._module_name(filled), tensors)
        pieces = []
        outputs = 0
        for index in filled:
            partition = self._partitions[index]
            columns = range(outputs + partition.columns.start, outputs + partition.columns.stop)
            pieces.append(Piece(module, Window(self._rows, columns)))
            outputs += partition.width
        if (module.spec.inputs, module.spec.outputs) != (self._inputs, outputs):
            sizes = f"{module.spec.inputs} x {module.spec.outputs}, but the model needs {self._inputs} x {outputs}"
            raise self._checkpoint.errors.damaged(module.name, f"The module's inputs and outputs are {sizes}.")
        return pieces

    def process_weights_after_loading(self, layer: Any) -> None:
        """Put the finished tensors in the placeholders' stead. A second call does nothing."""
        if self.kernel is None:
            self._stage()
        staged = self._staged
        if staged is None:
            return
        self._staged = None
        self._receiver.close()
        order = None
        if staged.input_order is not None:
            order = self._receiver.to_tensor(staged.input_order[self._rows.start : self._rows.stop])
        layer.register_buffer("input_order", order, persistent=False)
        if getattr(layer, "skip_bias_add", False) and layer.bias is not None:
            # A bias that the model adds by itself must not be put in Marlin's order.
            bias = layer.bias
            layer.bias = None
            staged.install(layer)
            layer.bias = bias
        else:
            staged.install(layer)
        forbid_reloading(layer)

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        """Run the kernel, on inputs in the order of its rows."""
        if self.gathers_across_ranks:
            x = tensor_model_parallel_all_gather(x.contiguous(), dim=-1)
        if layer.input_order is not None:
            x = x.index_select(-1, layer.input_order)
        return self.kernel.apply_weights(layer, x, bias)
