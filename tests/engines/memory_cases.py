"""The models whose memory is compared with vLLM's own, and the file that pins what vLLM built for them.

To pin the figures again, from the tests folder: python -m engines.memory_cases
"""

import importlib.util
import json
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from engines.lab import run_in_lab
from engines.sweep.checkpoints import write_dense
from family_cases import tiny
from support import SHARED, read_json, shared_names

PINNED = Path(__file__).with_name("memory_in_vllm.json")
# These have tens of thousands of tensors, and are cut to so many layers.
_LAYERS_KEPT = {
    "Kimi-K2.5": 2,
    "DeepSeek-V2-Lite-Chat-AWQ": 4,
    "MiroThinker-1.7-mini-int4-AutoRound": 2,
    "Qwen1.5-MoE-A2.7B-Chat-GPTQ-Int4": 2,
    "Qwen3-30B-A3B-GPTQ-Int4": 2,
    "Qwen3.5-35B-A3B-GPTQ-Int4": 4,
}
# vLLM builds dense modules where these have packed ones, and then refuses the tensors.
_MISBUILT = ("gptqmodel-llama-packed-embedding", "wizard-mega-13B-GPTQ")
# Kinds of cache that the conformance data lacks: from tests/family_cases, and dense from the sweep.
_TINY = (
    "gemma2",
    "gemma4_text per-layer inputs, shared kv",
    "gemma4_text heads by layer, biased",
    "falcon 40B",
    "gpt2",
)
_SWEPT = ("falcon_h1", "granitemoehybrid", "lfm2")


class Case(NamedTuple):
    """A model, as its kind and name, on a number of ranks."""

    model: str
    tp: int = 1
    expert_parallel: bool = False


def every_case():
    """Each model on one rank and on several. Qwen 3.5's tiny models have heads for only two."""
    yield from (Case(f"tiny/{name}", 2) for name in _TINY)
    yield from (Case(f"sweep/{name}", 2) for name in _SWEPT)
    for name in shared_names("families"):
        yield Case(f"families/{name}")
        yield Case(f"families/{name}", 2 if "qwen3_" in name else 4)
    for name in shared_names("published"):
        yield Case(f"published/{name}")
        yield Case(f"published/{name}", 4)
        if name in _LAYERS_KEPT:
            yield Case(f"published/{name}", 8, expert_parallel=True)


def folder_of(model, scratch):
    """The model's folder. A published model gets true headers over a hole, in `scratch`."""
    kind, name = model.split("/")
    if kind == "families":
        return SHARED / model
    if kind == "tiny":
        from tiny_models import quantized_folder  # imports torch

        return quantized_folder(next(case for case in tiny.every_case() if case.id == name))
    folder = scratch / name
    if folder.exists():
        return folder
    if kind == "sweep":
        write_dense(folder, name)
    else:
        _skeleton().skeleton(SHARED / model, folder, layers=_LAYERS_KEPT.get(name))
    return folder


@cache
def _skeleton():
    spec = importlib.util.spec_from_file_location("skeleton", SHARED / "cases" / "skeleton.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module._content = lambda *_: None  # only the headers are read
    return module


def measure(run, questions, scratch):
    """vLLM's figures for each (folder, TP size, expert parallelism), or None where it builds no model."""
    cases = [[folder, "sm80", tp, expert_parallel] for folder, tp, expert_parallel in questions]
    (scratch / "cases.json").write_text(json.dumps(cases, default=str))
    script = Path(__file__).with_name("measure_in_vllm.py")
    files = (scratch / "cases.json", scratch / "measured.json")
    run("vllm", "python", script, SHARED / "tools", *files, env={"VLLM_PLUGINS": "judge"}, timeout=3600)
    return [None if "error" in answer else _figures(answer) for answer in read_json(scratch / "measured.json")]


def _figures(answer):
    """What vLLM built, under the names of a verdict's `memory`."""
    windowed = {int(window): size for window, size in answer["by_window"].items() if int(window)}
    return {
        "weight_bytes": sum(answer["parameters"].values()),
        "kv_bytes_per_token": sum(answer["by_window"].values()),
        "windowed_bytes_per_token": sum(windowed.values()),
        "sliding_window": next(iter(windowed), None),
        "state_bytes": answer["state"],
        "model_max_context": answer["context"],
    }


def pinned():
    """vLLM's figures by case."""
    return {Case(*case): figures for case, figures in read_json(PINNED)}


def pin():
    """Measure every case, and write down those that vLLM builds."""
    cases = [case for case in every_case() if not case.model.endswith(_MISBUILT)]
    with tempfile.TemporaryDirectory() as scratch:
        questions = [(folder_of(model, Path(scratch)), *ranks) for model, *ranks in cases]
        measured = measure(run_in_lab, questions, Path(scratch))
    rows = [json.dumps([case, figures]) for case, figures in zip(cases, measured, strict=True) if figures]
    PINNED.write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    pin()
