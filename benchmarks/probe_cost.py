"""The probe's time against transformers', and its memory against depth."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from checkpoints import LLAMA_7B, Config, make, moe_config
from measure import GPTQKIT, LAB, clear, median_seconds, output_of, peak_megabytes, run, size_of

SECTIONS = ("speed", "depth", "large")
NARROW_LLAMA = LLAMA_7B | {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
}
QWEN_32B = LLAMA_7B | {
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}
MOE_106B = moe_config(hidden=4096, width=1408, experts=128, layers=1) | {"vocab_size": 151552}

# The least that transformers can do: it is handed token ids for prompts of the same lengths, and its logits are
# thrown away.
TRANSFORMERS = """
import sys, torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    for length in map(int, sys.argv[2:]):
        model(torch.randint(model.config.vocab_size, (1, length)), use_cache=False)
"""


def real_model() -> Path | None:
    """A quantized SmolLM2, if the conformance data is there to make it."""
    if not LAB.exists():
        return None
    folder = output_of(["bash", LAB, "real"]).splitlines()[-1]
    return Path(folder) / "smollm2-sym"


def speed(scratch: Path, model: Path | None, repeats: int) -> None:
    """Time the probe against transformers on the dense model. They take turns, so that a slow spell hits both."""
    if model is None:
        print(f"speed: skipped, there is no {LAB}; give --model")
        return
    dense = scratch / "dense"
    run([*GPTQKIT, "convert", model, dense, "--to", "dense", "--quiet"])

    # These two first runs also fill the caches.
    probe = [*GPTQKIT, "probe", model, "--quiet"]
    report = json.loads(output_of([*probe, "--format", "json"]))
    lengths = [prompt["tokens"] for prompt in report["prompts"]]
    transformers = [sys.executable, "-c", TRANSFORMERS, dense, *lengths]
    run(transformers)

    ours = []
    theirs = []
    ratios = []
    for _ in range(repeats):
        ours.append(run(probe))
        theirs.append(run(transformers))
        ratios.append(ours[-1].seconds / theirs[-1].seconds)
    print(
        f"{model.name}, {sum(lengths):,} tokens: {statistics.median(ratios):.2f}x transformers' time"
        f" ({min(ratios):.2f} to {max(ratios):.2f})"
    )
    for title, runs in {"probe": ours, "transformers": theirs}.items():
        print(f"  {title:14} {median_seconds(runs):5.1f} s {peak_megabytes(runs):6,.0f} MB", flush=True)


def memory(scratch: Path, title: str, config: Config, depths: tuple[int, ...]) -> None:
    """Show the probe's peak memory at each number of layers."""
    peaks = []
    for depth in depths:
        model = make(scratch / "model", config | {"num_hidden_layers": depth})
        result = run([*GPTQKIT, "probe", model, "--quiet"])
        peaks.append(result.megabytes)
        print(
            f"{title}, {depth:2} layers ({size_of(model) / 1e6:5,.0f} MB on disk): {result.seconds:5.1f} s,"
            f" peak {result.megabytes:6,.0f} MB, {result.megabytes / peaks[0]:.2f}x the first",
            flush=True,
        )
        clear(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="speed, depth or large. Default: the first two.")
    parser.add_argument("--model", type=Path, help="The checkpoint to time. Default: the lab's SmolLM2.")
    parser.add_argument("--scratch", type=Path, help="Where to put the made-up checkpoints: up to 7 GB.")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    sections = arguments.sections or ["speed", "depth"]
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch = Path(folder)
        if "speed" in sections:
            speed(scratch, arguments.model or real_model(), arguments.repeats)
        if "depth" in sections:
            memory(scratch, "width 1024", NARROW_LLAMA, depths=(4, 16, 64))
        if "large" in sections:
            memory(scratch, "layers of a 32B model", QWEN_32B, depths=(1, 3))
            memory(scratch, "layers of a 106B MoE", MOE_106B, depths=(1, 2))


if __name__ == "__main__":
    main()
