"""The log-probability that vLLM gives each token after the first, under each of a model's adapters.

Runs in vLLM's environment. Usage: python score_adapters_in_vllm.py CASES.json OUT.json
CASES has `tokens`, and `models`: for each folder, its adapters' folders. An empty name stands for no adapter.
"""

import gc
import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry


def score(model, adapters, tokens):
    engine = LLM(
        model,
        dtype="float16",
        enable_lora=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=1,
        kv_cache_memory_bytes=64 << 20,
        skip_tokenizer_init=True,
        compilation_config={"custom_ops": ["none"]},
    )
    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    scores = {}
    for number, adapter in enumerate(adapters, 1):
        request = LoRARequest(f"adapter-{number}", number, adapter) if adapter else None
        (result,) = engine.generate([{"prompt_token_ids": tokens}], sampling, lora_request=request, use_tqdm=False)
        steps = zip(result.prompt_logprobs[1:], tokens[1:], strict=True)
        scores[adapter] = [step[token].logprob for step, token in steps]
    return scores


def main(cases_file, out):
    cases = json.loads(Path(cases_file).read_text())
    registry._run_in_subprocess = lambda inspect: inspect()  # a process of its own would cost 10 s
    scores = {}
    for model, adapters in cases["models"].items():
        scores[model] = score(model, adapters, cases["tokens"])
        gc.collect()
        cleanup_dist_env_and_memory()
    Path(out).write_text(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[1:])
