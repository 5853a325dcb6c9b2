"""A rank's share of a block of experts, stacked in the form that an expert kernel reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, Array, all_zero
from gptqkit.formats.layer import Spec, sorting_order
from gptqkit.formats.layouts import rocm
from gptqkit.formats.layouts.codec import Codec, KernelCodec
from gptqkit.formats.transforms import take_outputs
from gptqkit.serving import packed, plain
from gptqkit.serving.checkpoint import Checkpoint, Module
from gptqkit.serving.inbox import Inbox, log_unpacking, log_widening
from gptqkit.serving.kernels import NAMES
from gptqkit.serving.packed import Parts, Window


def tp_flag(layer: Any) -> str:
    return f" --tp {layer.moe_config.tp_size}" if layer.moe_config.tp_size > 1 else ""


class Stack:
    """`scheme` is a spec without its sizes. vLLM calls the gate, up and down projections w1, w3 and w2.

    Every module's rows are sorted. Gate and up then produce their outputs in down's order, and `input_orders` says in
    which order they take their inputs. `obstacle` is why the inputs cannot be reordered, if they cannot.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        layer: Any,
        prefix: str,
        scheme: Spec,
        codecs: tuple[Codec, Codec],
        obstacle: str | None,
    ) -> None:
        self._checkpoint, self._layer, self._prefix, self._scheme = checkpoint, layer, prefix, scheme
        self._codecs, self._obstacle = {"w1": codecs[0], "w3": codecs[0], "w2": codecs[1]}, obstacle
        leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
        self._leaves = {shard: leaf for shard, leaf in leaves.items() if leaf}
        self._sets = {"w13": tuple(shard for shard in self._leaves if shard != "w2"), "w2": ("w2",)}
        # By the expert's number in the checkpoint.
        self._arrived: dict[int, dict[str, dict[str, Array]]] = {}
        self._biases: dict[tuple[int, str], Array] = {}
        self._input_orders: dict[int, Array] = {}
        self._channel_orders: dict[int, Array] = {}
        self._placed: set[int] = set()
        self._stacks: dict[str, Any] = {}  # under vLLM's names

    def open(self, dtype: Any) -> None:
        self.inbox = Inbox(self._checkpoint, self._layer, self._prefix, dtype)
        self._experts = sorted(
            (expert for expert in range(self._layer.global_num_experts) if self._local(expert) != -1), key=self._local
        )
        for name, shards in self._sets.items():
            self.inbox.open(self._checkpoint.suffixes(self._name(0, shards[0])), self._receive, f"{name}_")
            self.inbox.open({"bias": "bias"}, self._receive, f"{name}_")

    def _name(self, expert: int, shard: str) -> str:
        return f"{self._prefix}.{expert}.{self._leaves[shard]}"

    def _local(self, expert: int) -> int:
        return int(self._layer.expert_map_manager.map_global_to_local(expert))

    def _receive(
        self, suffix: str, tensor: Any, weight_name: str, shard_id: str, expert_id: int, return_success: bool = False
    ) -> bool:
        if self._local(expert_id) == -1:
            return False
        name = f"{self._name(expert_id, shard_id)}.{suffix}"
        values = self.inbox.array(name, tensor)
        if suffix == "bias":
            if values.shape != self._stored_shape(shard_id)[1:]:
                raise self._checkpoint.damaged(name, f"Its shape {list(values.shape)} is not the module's outputs.")
            self._biases[expert_id, shard_id] = values
            return True
        arrived = self._arrived.setdefault(expert_id, {shard: {} for shard in self._leaves})
        if expert_id in self._placed or suffix in arrived[shard_id]:
            raise self._checkpoint.surplus(name)
        arrived[shard_id][suffix] = values
        if all(self._checkpoint.is_complete(self._name(expert_id, shard), x) for shard, x in arrived.items()):
            self._place(expert_id)
        return True

    def _stored_shape(self, shard: str) -> tuple[int, int]:
        moe = self._layer.moe_config
        width = moe.intermediate_size_per_partition * moe.tp_size
        return (width, moe.hidden_dim) if shard == "w2" else (moe.hidden_dim, width)

    def _window(self, shard: str) -> Window:
        moe = self._layer.moe_config
        width = moe.intermediate_size_per_partition
        hidden, channels = range(moe.hidden_dim), range(moe.tp_rank * width, (moe.tp_rank + 1) * width)
        return Window(channels, hidden) if shard == "w2" else Window(hidden, channels)

    def _place(self, expert: int) -> None:
        """Write the expert into the stacks at once, so that the host never holds more than a few."""
        arrived = self._arrived.pop(expert, {})
        modules = {x: self._checkpoint.read(self._name(expert, x), arrived.get(x, {})) for x in self._leaves}
        for shard, module in modules.items():
            self._check(module, shard)
        self._note_orders(expert, modules)
        for name, shards in self._sets.items():
            axis, channels = int(self._codecs[shards[0]] is not rocm.MOE), self._channel_orders.get(expert)
            for position, shard in enumerate(shards):
                for part, values in self._share(modules[shard], shard, None if shard == "w2" else channels).items():
                    piece, key = self.inbox.tensor(values), f"{name}_{NAMES[part]}"
                    if key not in self._stacks:
                        shape = list(piece.shape)
                        shape[axis] *= len(shards)
                        self._stacks[key] = piece.new_empty(len(self._experts), *shape)
                    self._stacks[key][self._local(expert)].chunk(len(shards), axis)[position].copy_(piece)
        self._placed.add(expert)

    def _note_orders(self, expert: int, modules: Mapping[str, Module]) -> None:
        gate, up, down = modules["w1"], modules.get("w3", modules["w1"]), modules["w2"]
        if down.spec.act_order:
            self._channel_orders[expert] = sorting_order(down.g_idx)
        if not gate.spec.act_order and not up.spec.act_order:
            return
        order, flag = sorting_order(gate.g_idx), tp_flag(self._layer)
        if not np.array_equal(order, sorting_order(up.g_idx)):
            raise self._checkpoint.disagreement(up.name, gate.name, flag)
        if self._obstacle:
            cause = f"The expert is in act-order, which the plugin cannot serve {self._obstacle}."
            raise self._checkpoint.refusal(gate.name, cause, f"--for vllm --act-order dense{flag}")
        self._input_orders[expert] = order

    def _share(self, module: Module, shard: str, output_order: Array | None) -> Parts:
        codec, window, stored = self._codecs[shard], self._window(shard), module.spec
        spec = self._scheme._replace(inputs=len(window.inputs), outputs=len(window.outputs))
        same = (stored.bits, stored.group_size, stored.symmetric) == (spec.bits, spec.group_size, spec.symmetric)
        if isinstance(codec, KernelCodec) and module.codec is codec:
            sorted_alike = not stored.act_order or np.array_equal(module.parts["g_idx"], sorting_order(module.g_idx))
            if same and sorted_alike and output_order is None and packed.can_cut(codec, stored, window, is_last=True):
                return packed.join(codec, spec, [packed.cut(codec, stored, module.parts, window)])
            log_unpacking(f"the experts' {codec.name} tensors cannot be cut or reordered as needed")
        elif module.codec:
            log_unpacking(f"no expert kernel here reads their {module.codec.name} tensors")
        layer = module.layer() if output_order is None else take_outputs(module.layer(), output_order)
        layer = plain.cut(layer, window, spec.group_size)
        if layer.bits < spec.bits:
            log_widening(layer.bits, spec.bits)
            layer = plain.widen(layer, spec.bits)
        if not plain.zeros_fit(layer):
            cause = f"It has a zero point of {1 << layer.bits}, which no expert kernel can hold."
            raise self._checkpoint.refusal(module.name, cause, f"--for vllm+gptqkit{tp_flag(self._layer)}")
        # Marlin is packed here, not by vLLM, which orders the scales wrongly where a rank's width is one group.
        return {part: values for part, values in codec.pack(layer, spec).items() if part != "g_idx"}

    def _check(self, module: Module, shard: str) -> None:
        spec, scheme, needed = module.spec, self._scheme, self._stored_shape(shard)
        if (spec.inputs, spec.outputs) != needed:
            sizes = f"{spec.inputs} x {spec.outputs}, but the model needs {needed[0]} x {needed[1]}"
            raise self._checkpoint.damaged(module.name, f"Its inputs and outputs are {sizes}.")
        groups_fit = spec.groups == 1 or (scheme.group_size > 0 and spec.group_size % scheme.group_size == 0)
        codes_fit = spec.bits < scheme.bits or (spec.bits == scheme.bits and (spec.symmetric or not scheme.symmetric))
        if not groups_fit or not codes_fit:
            cause = "Its bits, group size or symmetry are not those that the config gives the block's first expert."
            raise self._checkpoint.refusal(module.name, cause, f"--for vllm+gptqkit{tp_flag(self._layer)}")

    def weights(self) -> dict[str, Any]:
        """The stacked tensors, under vLLM's names. Call it first, once everything has arrived."""
        self.inbox.close()
        for expert in self._experts:
            if expert not in self._placed:
                self._place(expert)
        stacks, self._stacks = self._stacks, {}
        return stacks

    def input_orders(self) -> Any:
        """[experts of all ranks, inputs], or None if this rank's are all in order."""
        if not self._input_orders:
            return None
        in_order = np.arange(self._layer.moe_config.hidden_dim, dtype=np.int32)
        orders = [self._input_orders.get(expert, in_order) for expert in range(self._layer.global_num_experts)]
        return self.inbox.tensor(np.stack(orders))

    def biases(self) -> dict[str, Any]:
        """[experts, projections, outputs], in no kernel's order, for each stack that has any."""

        def share(expert: int, shard: str) -> Array:
            outputs, bias = self._window(shard).outputs, self._biases.get((expert, shard))
            # The ranks' outputs of the down projection are summed, so only one adds the bias.
            if bias is None or (shard == "w2" and self._layer.moe_config.tp_rank):
                return np.zeros(len(outputs), FLOAT16)
            if shard != "w2" and expert in self._channel_orders:
                bias = bias[self._channel_orders[expert]]
            return bias[outputs.start : outputs.stop]

        return {
            f"{name}_bias": self.inbox.tensor(np.array([[share(x, shard) for shard in shards] for x in self._experts]))
            for name, shards in self._sets.items()
            if any(shard in shards for _, shard in self._biases)
        }

    def refuse_biases(self) -> None:
        for key, bias in self._biases.items():
            if not all_zero(bias):
                cause = "vLLM's Triton expert kernel would drop this bias."
                raise self._checkpoint.refusal(f"{self._name(*key)}.bias", cause, "--to dense")
