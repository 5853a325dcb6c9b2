"""What act-order's input gather costs in vLLM, against the same model in order. Run it with vLLM's Python."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoints import LLAMA_7B, make

import gptqkit

Clock = Callable[[], float]


@dataclass(frozen=True)
class Workload:
    """One request: the tokens that it gives, and those that it asks for."""

    title: str
    prompt_tokens: int
    generated_tokens: int


WORKLOADS = (
    Workload("prefill, 256 tokens", prompt_tokens=256, generated_tokens=1),
    Workload("decode, 16 tokens", prompt_tokens=1, generated_tokens=16),
)
BASELINE = "in order"
FIRST_ORDINARY_TOKEN = 3  # Llama's ids below it are special


def make_models(folder: Path, layers: int) -> dict[str, Path]:
    """The checkpoints to compare, by title."""
    config = LLAMA_7B | {"num_hidden_layers": layers}
    in_order = make(folder / "in-order", config)
    act_order = make(folder / "act-order", config, act_order=True)
    folded = folder / "folded"
    # For one rank, a conversion would not fold.
    if not gptqkit.convert(act_order, folded, engine="vllm", act_order="plugin", tp=2).ok:
        raise SystemExit("The act-order model did not convert.")
    # The same model in a second engine shows how far apart equal things measure.
    return {BASELINE: in_order, "in order, again": in_order, "act-order": act_order, "folded": folded}


def load(path: Path, tp: int) -> Any:
    """Start an engine that is small enough for four to share a device."""
    from vllm import LLM
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        for_device = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    else:
        for_device = {"gpu_memory_utilization": 0.2}
    return LLM(
        str(path),
        dtype="float16",
        tensor_parallel_size=tp,
        max_model_len=512,
        max_num_seqs=1,
        kv_cache_memory_bytes=256 << 20,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        **for_device,
    )


def seconds(engine: Any, workload: Workload, clock: Clock) -> float:
    """The time that an engine takes for one request."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=workload.generated_tokens, ignore_eos=True, detokenize=False)
    prompt = list(range(FIRST_ORDINARY_TOKEN, FIRST_ORDINARY_TOKEN + workload.prompt_tokens))
    started = clock()
    engine.generate([{"prompt_token_ids": prompt}], sampling, use_tqdm=False)
    return clock() - started


def compare(engines: dict[str, Any], workload: Workload, clock: Clock, repeats: int) -> None:
    """Print a row for each engine. They take turns, which keeps a change in the machine's load out of the ratios."""
    for engine in engines.values():  # warms it up
        seconds(engine, workload, clock)
    rounds = []
    for _ in range(repeats):
        rounds.append({name: seconds(engine, workload, clock) for name, engine in engines.items()})
    for name in engines:
        low, middle, high = statistics.quantiles(times[name] / times[BASELINE] for times in rounds)
        milliseconds = 1000 * statistics.median(times[name] for times in rounds)
        print(f"| {workload.title} | {name} | {milliseconds:.1f} | {middle:.3f} ({low:.3f} to {high:.3f}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="of Llama-7B's shapes")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy CPU; needs an in-process engine")
    options = parser.parse_args()
    if options.repeats < 2:
        parser.error("--repeats must be 2 or more")
    clock = time.process_time if options.cpu_time else time.perf_counter

    with tempfile.TemporaryDirectory() as folder:
        models = make_models(Path(folder), options.layers)
        engines = {name: load(path, options.tp) for name, path in models.items()}
    print("\n| Workload | Model | Median time, ms | Against in order: median (quartiles) |\n|---|---|---|---|")
    for workload in WORKLOADS:
        compare(engines, workload, clock, options.repeats)


if __name__ == "__main__":
    main()
