"""What act-order's input gather costs in vLLM, against the same model in order. Run it with vLLM's Python."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import LLAMA_7B, make

import gptqkit

# The prompt's length, and the tokens to generate.
WORKLOADS = {"prefill, 256 tokens": (256, 1), "decode, 16 tokens": (1, 16)}


def checkpoints(folder: Path, layers: int) -> dict[str, Path]:
    config = LLAMA_7B | {"num_hidden_layers": layers}
    in_order, act_order = make(folder / "in-order", config), make(folder / "act-order", config, act_order=True)
    if not gptqkit.convert(act_order, folder / "folded", engine="vllm", act_order="plugin").ok:
        raise SystemExit("The act-order model did not convert.")
    # The same model in a second engine shows how far apart equal things measure.
    return {"in order": in_order, "in order, again": in_order, "act-order": act_order, "folded": folder / "folded"}


def load(path: Path, tp: int) -> Any:
    from vllm import LLM
    from vllm.platforms import current_platform

    on_cpu = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return LLM(
        str(path),
        dtype="float16",
        tensor_parallel_size=tp,
        max_model_len=512,
        max_num_seqs=1,
        kv_cache_memory_bytes=256 << 20,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        **(on_cpu if current_platform.is_cpu() else {"gpu_memory_utilization": 0.2}),
    )


def seconds(engine: Any, clock: Callable[[], float], prompt: int, generated: int) -> float:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=generated, ignore_eos=True, detokenize=False)
    started = clock()
    engine.generate([{"prompt_token_ids": list(range(3, 3 + prompt))}], sampling, use_tqdm=False)
    return clock() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=1, help="of Llama-7B's shapes")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy CPU; needs an in-process engine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.repeats < 2:
        parser.error("--repeats must be 2 or more")
    with tempfile.TemporaryDirectory() as folder:
        engines = {name: load(path, options.tp) for name, path in checkpoints(Path(folder), options.layers).items()}
    print("\n| Workload | Model | Median time, ms | Against in order: median (quartiles) |\n|---|---|---|---|")
    for workload, sizes in WORKLOADS.items():
        # Taking turns keeps a change in the machine's load out of the ratios. The first round warms up.
        _, *rounds = (
            {name: seconds(engine, clock, *sizes) for name, engine in engines.items()}
            for _ in range(options.repeats + 1)
        )
        for name in engines:
            low, middle, high = statistics.quantiles(times[name] / times["in order"] for times in rounds)
            median = 1000 * statistics.median(times[name] for times in rounds)
            print(f"| {workload} | {name} | {median:.1f} | {middle:.3f} ({low:.3f} to {high:.3f}) |")


if __name__ == "__main__":
    main()
