"""Build and load checkpoints with vLLM's own code, as one rank on a GPU that is not there. Runs in vLLM's environment.

Usage: CASES.json OUT.json. A case is a path, a GPU architecture and a TP size. No kernel runs.
"""

import json
import re
import sys
import tempfile
import types
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import PlatformEnum, current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype

WEIGHTS = ("weight", "scales", "weight_packed", "weight_scale")
UNTOUCHED = 0x5A


def rocm_module(gpu):
    class Rocm(types.ModuleType):
        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            family = {"on_mi3xx": "gfx94", "on_gfx1x": "gfx1", "on_gfx12x": "gfx12", "on_cdna": "gfx9"}
            return lambda *_: gpu.startswith(family.get(name, name.removeprefix("on_")))

    return Rocm("vllm.platforms.rocm")


class AnyOperator:
    """Models and kernel choosers look native operators up. None is called."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name, None) or mock.Mock(side_effect=NotImplementedError(name))


@contextmanager
def pretending(gpu, tp):
    rocm, platform = gpu.startswith("gfx"), type(current_platform)
    capability = DeviceCapability(*((int(gpu[3:-2]), int(gpu[-2])) if rocm else divmod(int(gpu[2:]), 10)))
    sys.modules["vllm.platforms.rocm"] = rocm_module(gpu)
    with ExitStack() as stack:
        for holder, name, value in (
            (platform, "_enum", PlatformEnum.ROCM if rocm else PlatformEnum.CUDA),
            (platform, "get_device_capability", classmethod(lambda cls, device_id=0: capability)),
            *((torch.ops, space, AnyOperator(getattr(torch.ops, space))) for space in ("_C", "_rocm_C", "_moe_C")),
            (distributed.parallel_state, "_EP", distributed.get_tp_group()),
            (distributed.get_tp_group(), "world_size", tp),
            (distributed.get_tp_group(), "rank_in_group", tp - 1),
        ):
            stack.enter_context(mock.patch.object(holder, name, value))
        yield capability.to_int()


def engine_config(path, tp):
    arguments = EngineArgs(
        path,
        tensor_parallel_size=tp,
        distributed_executor_backend="mp",
        enforce_eager=True,
        max_model_len=64,
        skip_tokenizer_init=True,
        compilation_config={"custom_ops": ["none"]},
    )
    return arguments.create_engine_config()


def kernel_of(module):
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    kind = type(getattr(method, "kernel", None) or method).__name__
    backend = getattr(method, "wna16_moe_backend", None) or getattr(method, "wna16_backend", None)
    if backend:
        return f"{backend.value.title()} MoE"
    return (
        re.sub("^Auto|LinearKernel$|LinearMethod$", "", kind)
        if method and not re.search("Unquant|KVCache", kind)
        else None
    )


def load(path, gpu, tp):
    config = engine_config(path, tp)
    with pretending(gpu, tp) as capability, set_current_vllm_config(config):
        if config.quant_config and capability < config.quant_config.get_min_capability():
            raise ValueError("the GPU is too old for this method")
        with set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(config)
        weights = {name: x.data for name, x in model.named_parameters() if name.endswith(WEIGHTS) and x.numel()}
        for values in weights.values():
            values.view(torch.uint8).fill_(UNTOUCHED)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return {
        "kernels": sorted({kernel_of(module) for module in model.modules()} - {None}),
        "unloaded": [name for name, values in weights.items() if (values.view(torch.uint8) == UNTOUCHED).all()],
    }


def main(cases_file, out):
    cases = json.loads(Path(cases_file).read_text())
    with set_current_vllm_config(engine_config(cases[0][0], 1)), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
    results = []
    for case in cases:
        try:
            results.append(load(*case))
        except Exception as error:  # vLLM refuses with whatever is at hand
            results.append({"error": f"{type(error).__name__}: {error}"[:600]})
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*sys.argv[1:])
