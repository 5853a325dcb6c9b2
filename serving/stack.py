"""Collect a rank's block of experts into the stacked tensors that an expert kernel reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gptqkit.formats.dtypes import FLOAT16, Array, all_zero
from gptqkit.formats.layer import sorting_order
from gptqkit.serving import packed
from gptqkit.serving.checkpoint import Checkpoint
from gptqkit.serving.errors import TO_DENSE, WITHOUT_PLUGIN, tp_flag
from gptqkit.serving.expert_share import DOWN, GATE, UP, ExpertCutter, ExpertForm
from gptqkit.serving.kernels import PARAMETER_NAMES
from gptqkit.serving.loaded import LoadedModule
from gptqkit.serving.receiver import TensorReceiver

_ON_ANOTHER_RANK = -1  # as an expert's local number


class Stack:
    """The experts of one layer, as their tensors arrive.

    Every module's rows are sorted. Gate and up then produce their outputs in down's order, and `input_orders` says in
    which order they take their inputs. `obstacle` is why the inputs cannot be reordered, if they cannot.
    """

    def __init__(self, checkpoint: Checkpoint, layer: Any, prefix: str, form: ExpertForm, obstacle: str | None) -> None:
        self._checkpoint = checkpoint
        self._errors = checkpoint.errors
        self._layer = layer
        self._prefix = prefix
        self._form = form
        self._obstacle = obstacle
        self._cutter = ExpertCutter(checkpoint.errors, layer, form)
        leaves = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        self._leaves = {projection: leaf for projection, leaf in leaves.items() if leaf}  # an ungated MLP has no w3
        # vLLM's two stacks, each with the projections that lie side by side in it.
        self._members = {"w13": [projection for projection in self._leaves if projection != DOWN], "w2": [DOWN]}
        self._stacked: dict[str, Any] = {}  # under vLLM's names
        # These go by the expert's number in the checkpoint.
        self._arrived: dict[int, dict[str, dict[str, Array]]] = {}  # then by projection and suffix
        self._biases: dict[tuple[int, str], Array] = {}
        self._input_orders: dict[int, Array] = {}
        self._channel_orders: dict[int, Array] = {}
        self._placed: set[int] = set()

    def open(self, dtype: Any) -> None:
        """Wait for the stored tensors of this rank's experts."""
        self.receiver = TensorReceiver(self._errors, self._layer, self._prefix, dtype)
        here = [expert for expert in range(self._layer.global_num_experts) if self._local(expert) != _ON_ANOTHER_RANK]
        self._experts = sorted(here, key=self._local)
        for stack, projections in self._members.items():
            parts_by_suffix = self._checkpoint.parts_by_suffix(self._name(0, projections[0]))
            self.receiver.expect(parts_by_suffix | {"bias": "bias"}, self._receive, f"{stack}_")

    def _name(self, expert: int, projection: str) -> str:
        return f"{self._prefix}.{expert}.{self._leaves[projection]}"

    def _local(self, expert: int) -> int:
        """An expert's place in this rank's stacks."""
        return int(self._layer.expert_map_manager.map_global_to_local(expert))

    # While tensors arrive

    def _receive(
        self, suffix: str, tensor: Any, weight_name: str, shard_id: str, expert_id: int, return_success: bool = False
    ) -> bool:
        """Keep one tensor, and say whether it is this rank's. The names are vLLM's: `shard_id` is the projection."""
        if self._local(expert_id) == _ON_ANOTHER_RANK:
            return False
        name = f"{self._name(expert_id, shard_id)}.{suffix}"
        values = self.receiver.to_array(name, tensor)
        if suffix == "bias":
            _, outputs = self._cutter.stored_shape(shard_id)
            if values.shape != (outputs,):
                raise self._errors.damaged(name, f"The shape {list(values.shape)} does not fit the module's outputs.")
            self._biases[expert_id, shard_id] = values
            return True
        arrived = self._arrived.setdefault(expert_id, {projection: {} for projection in self._leaves})
        if expert_id in self._placed or suffix in arrived[shard_id]:
            raise self._errors.surplus(name)
        arrived[shard_id][suffix] = values
        if self._is_complete(expert_id):
            self._place(expert_id)
        return True

    def _is_complete(self, expert: int) -> bool:
        return all(
            self._checkpoint.is_complete(self._name(expert, projection), tensors)
            for projection, tensors in self._arrived[expert].items()
        )

    def _place(self, expert: int) -> None:
        """Write the expert into the stacks at once, so that the host never holds more than a few."""
        arrived = self._arrived.pop(expert, {})
        modules = {}
        for projection in self._leaves:
            modules[projection] = self._checkpoint.read(self._name(expert, projection), arrived.get(projection, {}))
        for projection, module in modules.items():
            self._cutter.check(module, projection)
        input_order = self._input_order(modules)
        if modules[DOWN].spec.act_order:
            self._channel_orders[expert] = self._channel_order(modules[DOWN])
        if input_order is not None:
            self._input_orders[expert] = input_order
        for stack, projections in self._members.items():
            for projection in projections:
                self._write(stack, expert, projection, modules[projection])
        self._placed.add(expert)

    def _channel_order(self, down: LoadedModule) -> Array:
        """The order of an act-order expert's hidden channels. vLLM would not put an adapter's in that order."""
        moe = self._layer.moe_config
        if moe.is_lora_enabled:
            cause = "The expert is in act-order, which the plugin cannot serve with LoRA enabled."
            raise self._errors.refusal(down.name, cause, WITHOUT_PLUGIN + tp_flag(moe.tp_size))
        return sorting_order(down.g_idx)

    def _input_order(self, modules: Mapping[str, LoadedModule]) -> Array | None:
        """The order in which an expert's gate and up take their inputs, or None if that is the usual one."""
        gate = modules[GATE]
        up = modules.get(UP, gate)
        if not gate.spec.act_order and not up.spec.act_order:
            return None
        tp_size = self._layer.moe_config.tp_size
        order = sorting_order(gate.g_idx)
        if not np.array_equal(order, sorting_order(up.g_idx)):
            raise self._errors.orders_disagree(up.name, gate.name, tp_size)
        if self._obstacle:
            cause = f"The expert is in act-order, which the plugin cannot serve {self._obstacle}."
            raise self._errors.refusal(gate.name, cause, WITHOUT_PLUGIN + tp_flag(tp_size))
        return order

    def _write(self, stack: str, expert: int, projection: str, module: LoadedModule) -> None:
        """Copy this rank's share of a module to its place. The first one to come gives the stack its shape."""
        members = self._members[stack]
        axis = packed.output_axis(self._form.codec(projection))
        output_order = None if projection == DOWN else self._channel_orders.get(expert)
        for part, values in self._cutter.share(module, projection, output_order).items():
            piece = self.receiver.to_tensor(values)
            name = f"{stack}_{PARAMETER_NAMES[part]}"
            if name not in self._stacked:
                shape = list(piece.shape)
                shape[axis] *= len(members)
                self._stacked[name] = piece.new_empty(len(self._experts), *shape)
            places = self._stacked[name][self._local(expert)].chunk(len(members), axis)
            places[members.index(projection)].copy_(piece)

    # Once everything has arrived

    def weights(self) -> dict[str, Any]:
        """Hand over the stacked tensors, under vLLM's names. Call it before `input_orders` and `biases`."""
        self.receiver.close()
        for expert in self._experts:
            if expert not in self._placed:
                self._place(expert)
        stacked = self._stacked
        self._stacked = {}
        return stacked

    def input_orders(self) -> Any:
        """Each expert's input order, as [experts of all ranks, inputs]. None if this rank's are all in order."""
        if not self._input_orders:
            return None
        in_order = np.arange(self._layer.moe_config.hidden_dim, dtype=np.int32)
        orders = [self._input_orders.get(expert, in_order) for expert in range(self._layer.global_num_experts)]
        return self.receiver.to_tensor(np.stack(orders))

    def biases(self) -> dict[str, Any]:
        """The biases of each stack that has any, as [experts, projections, outputs], in no kernel's order."""
        biased = {projection for _, projection in self._biases}
        stacked = {}
        for stack, projections in self._members.items():
            if biased.isdisjoint(projections):
                continue
            shares = [[self._bias_share(expert, projection) for projection in projections] for expert in self._experts]
            stacked[f"{stack}_bias"] = self.receiver.to_tensor(np.array(shares))
        return stacked

    def _bias_share(self, expert: int, projection: str) -> Array:
        outputs = self._cutter.window(projection).outputs
        bias = self._biases.get((expert, projection))
        # The ranks' outputs of the down projection are summed, so only the first adds the bias.
        if bias is None or (projection == DOWN and self._layer.moe_config.tp_rank > 0):
            return np.zeros(len(outputs), FLOAT16)
        if projection != DOWN and expert in self._channel_orders:
            bias = bias[self._channel_orders[expert]]
        return bias[outputs.start : outputs.stop]

    def refuse_biases(self) -> None:
        """Stop at any bias that has an effect, for a kernel that adds none."""
        for (expert, projection), bias in self._biases.items():
            if not all_zero(bias):
                cause = "vLLM's Triton expert kernel would drop this bias."
                raise self._errors.refusal(f"{self._name(expert, projection)}.bias", cause, TO_DENSE)
