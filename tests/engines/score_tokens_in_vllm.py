"""The log-probability that vLLM gives each token after the first. A multimodal model runs without its towers.

Runs in vLLM's environment. Usage: python score_tokens_in_vllm.py TOOLS TOKENS OUT.json FOLDER...
TOOLS holds score.py and dry_load.py, and TOKENS is a JSON list.
"""

import gc
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, sys.argv[1])

import dry_load
import score
import torch
import vllm.config.model
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.models import registry

TORCHVISION = ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional")


def text_positions(positions, *_):
    """Stands in for a native operator. In one prompt without images, every rotary axis counts the tokens."""
    positions[:] = torch.arange(positions.shape[1])


def run_without_towers():
    """Let vLLM run a multimodal model on text alone, in a lab that lacks torchvision."""
    for name in TORCHVISION:
        dry_load.stub_module(f"torchvision{name}", lambda _: mock.MagicMock())
    vllm.config.model.processor_has_attr = lambda *_, **__: False  # whether it transcribes speech
    vllm.LLM = partial(vllm.LLM, language_model_only=True)
    torch.ops._C.prepare_mrope_positions_cpu = text_positions


def main(tokens, out, *folders):
    run_without_towers()
    # bfloat16 is too coarse for the comparison, and a tiny Gemma does not overflow in float16.
    vllm.config.model._FLOAT16_NOT_SUPPORTED_MODELS.clear()
    registry._run_in_subprocess = lambda inspect: inspect()  # a process for each architecture would cost 10 s
    gc.freeze()
    scores = []
    for folder in folders:
        scores.append(score.with_vllm(folder, json.loads(tokens), tp=1))
        cleanup_dist_env_and_memory()
    Path(out).write_text(json.dumps(scores))


if __name__ == "__main__":
    main(*sys.argv[2:])
