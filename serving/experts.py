"""A block of experts: stack the stored modules in the form that vLLM's expert kernel reads."""

import copy
import math
from itertools import chain, product
from typing import Any

import numpy as np
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQMoEMethod
from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config, MoeWNA16Method
from vllm.model_executor.layers.quantization.utils.marlin_utils import check_moe_marlin_supports_layer
from vllm.platforms import current_platform

from gptqkit.formats.dtypes import FLOAT16, Array, all_zero
from gptqkit.formats.files.json_file import Json
from gptqkit.formats.layer import Spec
from gptqkit.formats.layouts import gptq, marlin, rocm
from gptqkit.formats.layouts.codec import Codec, KernelCodec
from gptqkit.serving import packed, plain
from gptqkit.serving.checkpoint import Checkpoint, Module
from gptqkit.serving.inbox import Inbox, log_unpacking, log_widening
from gptqkit.serving.kernels import NAMES, marlin_bias
from gptqkit.serving.packed import Parts, Window

LAYERS = RoutedExperts
_MARLIN_BACKENDS = (WNA16MoEBackend.MARLIN, WNA16MoEBackend.BATCHED_MARLIN)


def _tp_flag(layer: Any) -> str:
    return f" --tp {layer.moe_config.tp_size}" if layer.moe_config.tp_size > 1 else ""


def method_for(checkpoint: Checkpoint, layer: Any, prefix: str) -> Any:
    """The stored layout's own kernel where it can run, and otherwise vLLM's choice."""
    moe, first = layer.moe_config, f"{prefix}.0.{layer.ckpt_gate_proj_name}"
    if checkpoint.stored_name(first) is None:
        return UnquantizedFusedMoEMethod(moe)
    codec, stored_bits, size, symmetric = checkpoint.declared(first)
    bits, symmetric = max(stored_bits, 4), symmetric or stored_bits < 4
    common = math.gcd(moe.hidden_dim, moe.intermediate_size_per_partition)
    for_triton = codec is rocm.MOE and current_platform.is_cuda_alike() and moe.moe_backend in ("auto", "triton")
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": True, "desc_act": False}
    fits_marlin = (symmetric or bits == 4) and check_moe_marlin_supports_layer(layer, size, True)
    if fits_marlin and not for_triton and (method := _gptq_method(settings, moe, symmetric, codec)):
        codecs: tuple[Codec, Codec] = marlin.EXPERT_FEEDER, marlin.EXPERT_DOWN
        if method.wna16_moe_backend not in _MARLIN_BACKENDS:
            codecs = gptq.codec_for("plain"), gptq.codec_for("plain")
        method.stack = Stack(checkpoint, layer, prefix, Spec(bits, 0, 0, size, FLOAT16, symmetric), *codecs)
        return method
    fitted = size if for_triton and common % size == 0 else plain.kernel_group_size(size, common)
    if fitted is None:
        shape = f"{moe.hidden_dim} x {moe.intermediate_size_per_partition}"
        cause = f"No expert kernel takes a rank's {shape} in groups of {size}."
        raise checkpoint.refusal(prefix, cause, f"--for vllm+gptqkit{_tp_flag(layer)}", "--to dense")
    triton = TritonExperts(MoeWNA16Config.from_config(settings | {"group_size": fitted, "sym": symmetric}), moe)
    triton.stack = Stack(checkpoint, layer, prefix, Spec(bits, 0, 0, fitted, FLOAT16, symmetric), rocm.MOE, rocm.MOE)
    return triton


def _gptq_method(settings: Json, moe: Any, symmetric: bool, codec: Codec | None) -> "GptqExperts | None":
    """None where the Triton kernel serves better."""
    config = AutoGPTQConfig.from_config(settings)
    config.is_sym = symmetric  # its constructor refuses what Marlin's expert kernel takes
    left_to_us = moe.moe_backend == "auto" and current_platform.is_cuda()
    # Other backends may rank ahead of Marlin, but need a repack and are not given zero points.
    asked = copy.copy(moe)
    if left_to_us and (isinstance(codec, marlin.MarlinCodec) or not symmetric):
        asked.moe_backend = "marlin"
    try:
        method = GptqExperts(config, asked)
    except (ValueError, NotImplementedError):
        return None
    method.moe = moe  # the layer goes on changing its own
    dequantizes = left_to_us and method.wna16_moe_backend is WNA16MoEBackend.EMULATION
    return method if method.wna16_moe_backend in _MARLIN_BACKENDS or (symmetric and not dequantizes) else None


class Stack:
    """This rank's share of each expert, in the given codecs. `scheme` is a spec without its sizes."""

    def __init__(
        self, checkpoint: Checkpoint, layer: Any, prefix: str, scheme: Spec, feeder: Codec, down: Codec
    ) -> None:
        self._checkpoint, self._layer, self._prefix, self._scheme = checkpoint, layer, prefix, scheme
        self._codecs = {"w1": feeder, "w3": feeder, "w2": down}
        self._leaves = {"w1": layer.ckpt_gate_proj_name, "w3": layer.ckpt_up_proj_name, "w2": layer.ckpt_down_proj_name}
        self._sets = {"w13": ("w1", "w3") if layer.ckpt_up_proj_name else ("w1",), "w2": ("w2",)}
        # By the expert's number in the checkpoint, and the projection.
        self._arrived: dict[tuple[int, str], dict[str, Array]] = {}
        self._placed: set[tuple[int, str]] = set()
        self._stacks: dict[str, Any] = {}  # under vLLM's names
        self._biases: dict[tuple[int, str], Array] = {}

    def open(self, dtype: Any) -> None:
        self.inbox = Inbox(self._checkpoint, self._layer, self._prefix, dtype)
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
        key, name = (expert_id, shard_id), self._name(expert_id, shard_id)
        values = self.inbox.array(f"{name}.{suffix}", tensor)
        if suffix == "bias":
            self._biases[key] = values
            return True
        if key in self._placed or suffix in self._arrived.setdefault(key, {}):
            raise self._checkpoint.surplus(f"{name}.{suffix}")
        self._arrived[key][suffix] = values
        if self._checkpoint.is_complete(name, self._arrived[key]):
            self._prepare(*key)
        return True

    def _window(self, shard: str) -> Window:
        moe = self._layer.moe_config
        width = moe.intermediate_size_per_partition
        hidden, channels = range(moe.hidden_dim), range(moe.tp_rank * width, (moe.tp_rank + 1) * width)
        return Window(channels, hidden) if shard == "w2" else Window(hidden, channels)

    def _prepare(self, expert: int, shard: str) -> None:
        """Write this rank's share into the stacks, so that the host never holds more than a few modules."""
        module = self._checkpoint.read(self._name(expert, shard), self._arrived.pop((expert, shard), {}))
        self._check(module, shard)
        name = "w2" if shard == "w2" else "w13"
        shards, axis = self._sets[name], int(self._codecs[shard] is not rocm.MOE)
        for part, values in self._share(module, shard).items():
            piece, key = self.inbox.tensor(values), f"{name}_{NAMES[part]}"
            if key not in self._stacks:
                shape = list(piece.shape)
                shape[axis] *= len(shards)
                self._stacks[key] = piece.new_empty(len(self._experts()), *shape)
            self._stacks[key][self._local(expert)].chunk(len(shards), axis)[shards.index(shard)].copy_(piece)
        self._placed.add((expert, shard))

    def _share(self, module: Module, shard: str) -> Parts:
        codec, window, stored = self._codecs[shard], self._window(shard), module.spec
        spec = self._scheme._replace(inputs=len(window.inputs), outputs=len(window.outputs))
        same = (stored.bits, stored.group_size, stored.symmetric) == (spec.bits, spec.group_size, spec.symmetric)
        if isinstance(codec, KernelCodec) and module.codec is codec:
            if same and packed.can_cut(codec, stored, window, is_last=True):
                return packed.join(codec, spec, [packed.cut(codec, stored, module.parts, window)])
            log_unpacking(f"their {codec.name} tensors cannot be cut or joined as needed")
        elif module.codec:
            log_unpacking(f"no expert kernel here reads their {module.codec.name} tensors")
        layer = plain.cut(module.layer(), window, spec.group_size)
        if layer.bits < spec.bits:
            log_widening(layer.bits, spec.bits)
            layer = plain.widen(layer, spec.bits)
        if not plain.zeros_fit(layer):
            cause = f"It has a zero point of {1 << layer.bits}, which no expert kernel can hold."
            raise self._checkpoint.refusal(module.name, cause, f"--for vllm+gptqkit{_tp_flag(self._layer)}")
        # Marlin is packed here, not by vLLM, which orders the scales wrongly where a rank's width is one group.
        parts = codec.pack(layer, spec)
        return {part: parts[part] for part in parts if part != "g_idx"}

    def _check(self, module: Module, shard: str) -> None:
        moe, spec, scheme = self._layer.moe_config, module.spec, self._scheme
        needed = (moe.hidden_dim, moe.intermediate_size_per_partition * moe.tp_size)[:: -1 if shard == "w2" else 1]
        if (spec.inputs, spec.outputs) != needed:
            sizes = f"{spec.inputs} x {spec.outputs}, but the model needs {needed[0]} x {needed[1]}"
            raise self._checkpoint.damaged(module.name, f"Its inputs and outputs are {sizes}.")
        if spec.act_order:
            cause = "The expert is in act-order, and vLLM's expert kernels cannot give each expert its own input order."
            raise self._checkpoint.refusal(module.name, cause, f"--for vllm --act-order dense{_tp_flag(self._layer)}")
        groups_fit = spec.groups == 1 or (scheme.group_size > 0 and spec.group_size % scheme.group_size == 0)
        codes_fit = spec.bits < scheme.bits or (spec.bits == scheme.bits and (spec.symmetric or not scheme.symmetric))
        if not groups_fit or not codes_fit:
            cause = "Its bits, group size or symmetry are not those that the config gives the block's first expert."
            raise self._checkpoint.refusal(module.name, cause, f"--for vllm+gptqkit{_tp_flag(self._layer)}")

    def _experts(self) -> list[int]:
        return sorted((x for x in range(self._layer.global_num_experts) if self._local(x) != -1), key=self._local)

    def weights(self) -> dict[str, Any]:
        """The stacked tensors, under vLLM's names. It closes the inbox."""
        self.inbox.close()
        for key in product(self._experts(), chain(*self._sets.values())):
            if key not in self._placed:
                self._prepare(*key)
        stacks, self._stacks = self._stacks, {}
        return stacks

    def biases(self) -> dict[str, Any]:
        """[experts, projections, outputs] in natural order, for each stack that has any."""

        def share(expert: int, shard: str) -> Array:
            outputs, bias = self._window(shard).outputs, self._biases.get((expert, shard))
            # The ranks' outputs of the down projection are summed, so only one adds the bias.
            if bias is None or (shard == "w2" and self._layer.moe_config.tp_rank):
                return np.zeros(len(outputs), FLOAT16)
            return bias[outputs.start : outputs.stop]

        experts = self._experts()
        return {
            f"{name}_bias": self.inbox.tensor(np.array([[share(x, shard) for shard in shards] for x in experts]))
            for name, shards in self._sets.items()
            if any(shard in shards for _, shard in self._biases)
        }

    def refuse_biases(self) -> None:
        for key, bias in self._biases.items():
            if not all_zero(bias):
                cause = "vLLM's Triton expert kernel would drop this bias."
                raise self._checkpoint.refusal(f"{self._name(*key)}.bias", cause, "--to dense")


class GptqExperts(AutoGPTQMoEMethod):  # type: ignore[misc]
    stack: Stack

    def create_weights(self, layer: Any, params_dtype: Any, **sizes: Any) -> None:
        self._sizes = sizes | {"params_dtype": params_dtype}
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        weights, biases = self.stack.weights(), self.stack.biases()
        if self.wna16_moe_backend not in _MARLIN_BACKENDS:
            super().create_weights(layer, **self._sizes)
            layer._loaded_expert_biases.update(biases)
            for name, tensor in (weights | {name: bias.flatten(1) for name, bias in biases.items()}).items():
                getattr(layer, name).data = tensor
            super().process_weights_after_loading(layer)
            return
        for name, bias in biases.items():
            outputs = weights[name.replace("bias", "scales")].shape[2] // bias.shape[1]
            weights[name] = marlin_bias(bias, outputs).flatten(1)
        for name, tensor in weights.items():
            self.stack.inbox.install(name, tensor)
        layer.w13_weight, layer.w2_weight = layer.w13_qweight, layer.w2_qweight
        self._setup_kernel(layer)


class TritonExperts(MoeWNA16Method):  # type: ignore[misc]
    stack: Stack

    def create_weights(self, layer: Any, params_dtype: Any, **_: Any) -> None:
        layer.group_size = self.quant_config.group_size
        self.stack.open(params_dtype)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.stack.refuse_biases()
        for name, tensor in self.stack.weights().items():
            self.stack.inbox.install(name, tensor)
        super().process_weights_after_loading(layer)
