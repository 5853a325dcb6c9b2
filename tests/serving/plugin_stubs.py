"""Runs in vLLM's environment: its loaders and kernel classes on a pretended GPU, up to the native call.

Each function returns, rank by rank, a dict of the calls that the packed layers make. A call has the operator's
arguments as arrays, and `inputs`: for each column of its activations, the layer's input that it holds, or -1.
"""

import json
import sys
import tempfile
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import plugin_engine  # noqa: F401 (for its warm-up)
import torch
import vllm.config.model
from safetensors.torch import load_file
from vllm import EngineArgs, _custom_ops, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.model_loader.reload.lifecycle import finish_reload, start_reload
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.plugins import load_general_plugins
from vllm.v1.worker.workspace import init_workspace_manager

from gptqkit.formats.layouts.codec import Codec

calls, repacks = [], []


def _codes(words, bits):
    return ((words[:, None] >> torch.arange(0, 32, bits)[:, None]) & ((1 << bits) - 1)).flatten(0, 1)


def _marlin_repack(words, size_k, size_n, num_bits):
    """vLLM's own reference for its CUDA kernel."""
    repacks.append("marlin")
    order = marlin_utils_test.get_weight_perm(num_bits)
    return marlin_utils_test.marlin_weights(_codes(words, num_bits), size_k, size_n, num_bits, order)


def _shuffle(words, bits):
    repacks.append("shuffle")
    if bits == 4:
        shifts = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])[:, None]
        words.copy_((_codes(words, 4).unflatten(0, (-1, 8)) << shifts).sum(1))


def _array(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().float().numpy() if value.dtype == torch.bfloat16 else value.detach().numpy()


def _number(high, low):
    return 64 * high.long() + low.long() - 1


def _record(kernel, x, outputs, **arguments):
    if len(x) != 2:  # latent attention reads a layer's weight by running it, as it loads
        return x.new_zeros(len(x), outputs)
    inputs = _array(_number(*x))
    calls.append({"kernel": kernel, "inputs": inputs} | {name: _array(value) for name, value in arguments.items()})
    return x.new_zeros(len(x), outputs)


def _marlin(x, codes, bias, scales, global_scale, zeros, workspace, type_id, size_n, size_k, **_):
    arguments = {"codes": codes, "scales": scales, "zeros": zeros, "bias": bias}
    return _record("Marlin", x, size_n, **arguments, type_id=type_id, size_n=size_n, size_k=size_k)


def _machete(a, b_q, b_type, b_group_zeros, b_group_scales, b_group_size):
    arguments = {"codes": b_q, "scales": b_group_scales, "zeros": b_group_zeros, "group_size": b_group_size}
    return _record("Machete", a, b_q.shape[1], **arguments, bits=b_type.size_bits, midpoint=b_type.bias)


def _exllama(x, codes, zeros, scales, shuffled, v2, bits):
    assert shuffled and not v2
    return _record("Exllama", x, codes.shape[1], codes=codes, scales=scales, zeros=zeros, bits=bits)


def _rdna3(x, codes, zeros, scales, v2):
    assert not v2
    return _record("RDNA3W4A16", x, codes.shape[1], codes=codes, scales=scales, zeros=zeros, bits=4)


def _hybrid(x, codes, scales, zeros, bias, units, group_size, *_):
    arguments = {"codes": codes, "scales": scales, "zeros": zeros, "bias": bias, "group_size": group_size}
    return _record("RDNAHybridW4A16", x, len(codes), **arguments)


def _triton(x, codes, scales, zeros, group_size, midpoint, bits):
    arguments = {"codes": codes, "scales": scales, "zeros": zeros, "group_size": group_size}
    return _record("TritonW4A16", x, scales.shape[1], **arguments, midpoint=midpoint, bits=bits)


def _experts(kernel, hidden_states, w1, w2, topk_ids, **_):
    """The two tokens are the digits of each input's number, and both go to every expert."""
    experts, config = kernel.fused_experts, kernel.fused_experts.quant_config
    call = {"kernel": type(experts).__name__.replace("WNA16", "").replace("Experts", " MoE")}
    call |= {"bits": 4 if config.use_int4_w4a16 else 8, "block_shape": config.block_shape}
    call |= {"w13_codes": w1, "w13_scales": config.w1_scale, "w13_zeros": config.w1_zp, "w13_bias": config.w1_bias}
    call |= {"w2_codes": w2, "w2_scales": config.w2_scale, "w2_zeros": config.w2_zp, "w2_bias": config.w2_bias}
    rows = hidden_states.repeat_interleave(topk_ids.shape[1], 0)[topk_ids.flatten().argsort(stable=True)].long()
    calls.append(
        {name: _array(value) for name, value in call.items()} | {"inputs": _array(_number(rows[::2], rows[1::2]))}
    )
    return torch.zeros_like(hidden_states)


def _align(topk_ids, experts, block, sorted_ids, block_experts, total, expert_map, *_):
    """Sort the tokens by expert, and pad each expert's to whole blocks."""
    flat, start = topk_ids.flatten(), 0
    sorted_ids.fill_(len(flat))
    for expert in flat.unique().tolist():
        (own,) = torch.where(flat == expert)
        end = start + -(-len(own) // block) * block
        sorted_ids[start : start + len(own)] = own
        block_experts[start // block : end // block] = expert
        start = end
    total.fill_(start)


def _silu_and_mul(output, x):
    gate, up = x.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def _pretend(gpu, interpret=False):
    platform, is_rocm = type(current_platform), gpu.startswith("gfx")
    digits = (int(gpu[3:-2]), int(gpu[-2])) if is_rocm else divmod(int(gpu[2:]), 10)
    platform._enum = PlatformEnum.ROCM if is_rocm else PlatformEnum.CUDA
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*digits))
    platform.num_compute_units = classmethod(lambda *_, **__: 8)
    if is_rocm:
        sys.modules.pop("vllm.platforms.rocm", None)
        with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(gcnArchName=gpu)):
            import vllm.platforms.rocm  # noqa: F401
    _custom_ops.gptq_marlin_repack, _custom_ops.gptq_shuffle = _marlin_repack, _shuffle
    _custom_ops.gptq_marlin_moe_repack = lambda stack, *sizes: torch.stack([_marlin_repack(x, *sizes) for x in stack])
    _custom_ops.machete_prepack_B = lambda words, **_: repacks.append("machete") or words
    _custom_ops.machete_mm, _custom_ops.gptq_gemm = _machete, _exllama
    _custom_ops.gptq_gemm_rdna3 = torch.ops._rocm_C.gptq_gemm_rdna3 = _rdna3
    torch.ops.vllm.marlin_gemm, torch.ops.vllm.rdna_hybrid_w4a16_apply = _marlin, _hybrid
    _custom_ops.moe_align_block_size, torch.ops._C.silu_and_mul = _align, _silu_and_mul
    _custom_ops.moe_sum = lambda x, output: output.copy_(x.sum(1))
    platform.get_device_name = classmethod(lambda *_: gpu)
    torch.accelerator.current_device_index = torch.accelerator.max_memory_allocated = lambda *_: 0
    torch.cuda.Stream = torch.cuda.Event = mock.Mock
    if interpret:
        init_workspace_manager(torch.device("cpu"))
    else:
        torch.ops.vllm.triton_w4a16_gemm, FusedMoEKernel.apply = _triton, _experts
    unpack = Codec.unpack
    Codec.unpack = lambda codec, *arguments: repacks.append(f"unpack {codec.name}") or unpack(codec, *arguments)


def _ranks(config, tp):
    """Loading needs no communication, so one process can play each rank in turn."""
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        groups = [distributed.get_tp_group(), distributed.parallel_state._EP]
        for rank in range(tp):
            for group in filter(None, groups):
                group.world_size, group.rank_in_group = tp, rank
            config.compilation_config.static_forward_context.clear()
            yield rank


def _apply(layer, whole):
    """As the layer's `forward` would, but with no sum over the ranks."""
    x, bias = whole, None if getattr(layer, "skip_bias_add", False) else layer.bias
    if isinstance(layer, linear.RowParallelLinear):
        x, bias = whole.chunk(layer.tp_size, -1)[layer.tp_rank], None if layer.tp_rank else bias

    def all_gather(share, dim):
        assert dim == -1 and torch.equal(share, x)
        return whole

    distributed.get_tp_group().all_gather = all_gather
    return layer.quant_method.apply(layer, x, bias)


def _route(layer, x, weights, chosen):
    return layer.forward_modular(x, weights, chosen.int())


def _call(layer, dtype):
    # Two digits, so that bfloat16 holds them. Padding is zero and so reads as -1.
    width = layer.hidden_size if isinstance(layer, RoutedExperts) else getattr(layer, "input_size", None)
    number = torch.arange(width or layer.embedding_dim) + 1
    x = torch.stack([number // 64, number % 64]).to(dtype)
    if isinstance(layer, RoutedExperts):
        chosen = torch.arange(layer.global_num_experts).repeat(2, 1)
        _route(layer, x, torch.ones(chosen.shape), chosen)
    else:
        _apply(layer, x)
    return calls.pop()


def _engine_config(path, tp, **options):
    return EngineArgs(
        str(path),
        tensor_parallel_size=tp,
        enforce_eager=True,
        max_model_len=128,
        skip_tokenizer_init=True,
        compilation_config={"custom_ops": ["none"]},
        **options,
    ).create_engine_config()


def _models(path, gpu, tp, interpret=False, **options):
    """Each rank's packed layers in turn, through vLLM's model and loader."""
    config = _engine_config(path, tp, **options)
    for rank in _ranks(config, tp):
        if not rank:
            _pretend(gpu, interpret)
        yield {
            name.removesuffix(".routed_experts"): layer
            for name, layer in get_model(vllm_config=config).named_modules()
            if isinstance(layer, linear.LinearBase | ParallelLMHead | RoutedExperts)
            and "Unquantized" not in type(layer.quant_method).__name__
        }


def model_calls(path, gpu, tp=1, dtype="float16", **options):
    """Also returns what was repacked on the way."""
    models = _models(path, gpu, tp, dtype=dtype, **options)
    return [{name: _call(x, getattr(torch, dtype)) for name, x in layers.items()} for layers in models], repacks


def _without_torchvision():
    """The wrappers' code imports it for their image processors, which no test runs."""
    for name in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        module = mock.MagicMock(__path__=[], __spec__=ModuleSpec(f"torchvision{name}", None))
        sys.modules.setdefault(f"torchvision{name}", module)
    vllm.config.model.processor_has_attr = lambda *_, **__: False  # it asks whether the model transcribes speech


def family_calls(path, gpu, tp):
    """As `model_calls`, for an architecture that the warm-up has not imported."""
    _without_torchvision()
    torch.ops._C.gelu_tanh_and_mul = torch.ops._C.gelu_and_mul = mock.Mock()
    registry._run_in_subprocess = lambda inspect: inspect()
    return model_calls(path, gpu, tp, dtype="bfloat16")[0]


def reloading_errors(path, gpu):
    """What each of vLLM's ways to reload weights raises."""
    config = _engine_config(path, 1, dtype="float16")
    tensors = sorted(load_file(path / "model.safetensors").items())
    experts = [(name, tensor) for name, tensor in tensors if ".experts." in name]

    def update(model):
        start_reload(model)
        model.load_weights(iter(tensors))
        finish_reload(model, config.model_config, torch.device("cpu"))

    ways = {
        "reload_weights": lambda model: reload_weights(config, model, iter(tensors), None, True),
        "load_weights": lambda model: model.load_weights(iter(tensors)),
        "load_weights of experts": lambda model: model.load_weights(iter(experts)),
        "weight update": update,
    }
    errors = {}
    for _ in _ranks(config, 1):
        _pretend(gpu)
        model = get_model(vllm_config=config)
        for name, reload in ways.items():
            try:
                reload(model)
                errors[name] = None
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"
    return errors


def expert_outputs(path, gpu, tp, block, routing):
    """Each rank's output from Triton's interpreter. `routing` is the tokens, their weights and their experts."""
    models = _models(path, gpu, tp, interpret=True, dtype="float16")
    return [_array(_route(layers[block], *map(torch.from_numpy, routing))) for layers in models]


def _lone_layer(path, inputs, outputs, split, dtype, **options):
    label = json.loads((path / "config.json").read_text())["quantization_config"]
    tensors = load_file(path / "model.safetensors")
    ours = get_quantization_config("gptqkit").override_quantization_method(label, None)
    config = get_quantization_config(ours or "gptq").from_config(label)
    config.maybe_update_config(str(path))
    config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    options |= {"bias": any(name.endswith(".bias") for name in tensors), "params_dtype": dtype, "quant_config": config}
    if split == "qkv":
        heads = [width // 32 for width in outputs[:2]]
        layer = linear.QKVParallelLinear(inputs, 32, *heads, prefix="layers.0.qkv_proj", **options)
    else:
        layer = linear.RowParallelLinear(inputs, outputs, prefix="layers.0.o_proj", **options)
    for name, tensor in config.get_checkpoint_weight_mapper().apply(tensors.items()):
        module, suffix = name.split(".")[2:]
        parameter = getattr(layer, suffix)
        parameter.weight_loader(parameter, tensor, *([module[0]] if split == "qkv" else []))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def layer_calls(path, gpu, inputs, outputs, split="row", tp=1, dtype="float16", x=None, **options):
    """A checkpoint of `layers.0.o_proj`, or of q, k and v. Given `x`, Triton's interpreter computes the outputs."""
    load_general_plugins()
    results, dtype = [], getattr(torch, dtype)
    for rank in _ranks(VllmConfig(), tp):
        if not rank:
            _pretend(gpu, interpret=x is not None)
        layer = _lone_layer(path, inputs, outputs, split, dtype, **options)
        result = _call(layer, dtype) if x is None else {"y": _array(_apply(layer, torch.from_numpy(x)))}
        results.append(result | {"layer_bias": _array(layer.bias)})
    return results, repacks


def claims(label, flag):
    load_general_plugins()
    return get_quantization_config("gptqkit").override_quantization_method(label, flag) == "gptqkit"


def with_other_internals(change, **arguments):
    """As a later release might be. vLLM's own modules have already imported these names, and so still work."""
    if change == "signature":
        marlin_utils.apply_gptq_marlin_linear = lambda input, weight, g_idx: None
    else:
        del marlin_utils.marlin_permute_bias
    return model_calls(**arguments)
