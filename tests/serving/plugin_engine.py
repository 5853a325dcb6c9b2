"""Runs in vLLM's environment: the whole engine, on whatever device there is."""

import importlib
import multiprocessing
import sys

import numpy as np
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.platforms import current_platform

from gptqkit.formats.fields import gather_fields

ON_CPU = current_platform.is_cpu()
_FAMILIES = ("Llama", "Qwen2", "Qwen3", "Phi3", "Mistral", "Mixtral", "Qwen3Moe", "Falcon")


def _warm_up():
    """Do once, before the forks, what each would spend seconds on."""
    gather_fields(np.zeros((1, 1), np.uint32), np.arange(8), 4)
    if not ON_CPU:  # these imports might start a GPU's driver, which does not survive a fork
        return
    for architecture in (f"{family}ForCausalLM" for family in _FAMILIES):
        # Given the class, vLLM does not start another Python to inspect it.
        ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.v1.executor import multiproc_executor

    get_quantization_config("gptq")
    importlib.import_module("vllm.v1.worker.cpu_worker")
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")


_warm_up()


def devices():
    return ("cpu", 0) if ON_CPU else (current_platform.device_name, current_platform.device_count())


def _describe(worker):
    """What serves each packed layer, and how many bytes it holds."""
    layers = {}
    for name, layer in worker.get_model().named_modules():
        method = getattr(layer, "quant_method", None)
        if hasattr(method, "kernel"):
            layers[name] = {
                "method": type(method).__name__,
                "bytes": sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers())),
                "gathers_across_ranks": getattr(method, "gathers_across_ranks", False),
            }
    return layers


def score(path, tokens, tp=1, **options):
    """The log-probability of each token but the first, and the layers of rank 0."""
    if ON_CPU:
        options |= {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    engine = LLM(
        str(path),
        **{"dtype": "float16"} | options,
        tensor_parallel_size=tp,
        max_model_len=128,
        max_num_seqs=1,
        kv_cache_memory_bytes=32 << 20,
        skip_tokenizer_init=True,
    )
    try:
        sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        (result,) = engine.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
        steps = zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
        return {
            "logprobs": [step[token].logprob for step, token in steps],
            "layers": engine.collective_rpc(_describe)[0],
            "imported": sorted(name for name in sys.modules if name.startswith("gptqkit.serving")),
        }
    finally:
        engine.llm_engine.engine_core.shutdown()
