"""The probe's time against transformers', and its memory against depth. Usage: probe_cost.py [SECTION...] [options]."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import GPTQKIT, LLAMA_7B, clear, experts, make, run, size_of

LAB = Path(os.environ.get("GPTQKIT_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "tools" / "lab"
QWEN_32B = LLAMA_7B | {"hidden_size": 5120, "intermediate_size": 27648, "vocab_size": 152064}
QWEN_32B |= {"num_attention_heads": 40, "num_key_value_heads": 8}
MOE_106B = experts(hidden=4096, width=1408, count=128, layers=1) | {"vocab_size": 151552}

WRITE_PROMPTS = """
import json, sys
from gptqkit.formats.sources.hub import resolve
from gptqkit.validators.probe.prompts import DEFAULT_LENGTHS, load_tokenizer, make_prompts
tokenizer = load_tokenizer(resolve(sys.argv[1]))
print(json.dumps([prompt.ids for prompt in make_prompts(tokenizer, {}, DEFAULT_LENGTHS, len(tokenizer))]))
"""
# The least that transformers can do: it is handed the token ids, and its logits are thrown away.
TRANSFORMERS = """
import json, sys, torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    for ids in json.loads(sys.argv[2]):
        model(torch.tensor([ids]), use_cache=False)
"""


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def speed(scratch: Path, model: Path | None, repeats: int) -> None:
    """The two take turns, so that a slow spell hits both. The first pair fills the caches."""
    if model is None and not LAB.exists():
        print(f"speed: skipped, there is no {LAB}; give --model")
        return
    model = model or Path(output_of("bash", LAB, "real").splitlines()[-1]) / "smollm2-sym"
    run([*GPTQKIT, "convert", model, scratch / "dense", "--to", "dense", "--quiet"])
    prompts = output_of(sys.executable, "-c", WRITE_PROMPTS, model)
    commands = [*GPTQKIT, "probe", model, "--quiet"], [sys.executable, "-c", TRANSFORMERS, scratch / "dense", prompts]
    pairs = [[run(command) for command in commands] for _ in range(repeats + 1)][1:]
    ratios = sorted(ours.seconds / theirs.seconds for ours, theirs in pairs)
    print(f"{model.name}, {sum(map(len, json.loads(prompts))):,} tokens:", end=" ")
    print(f"{statistics.median(ratios):.2f}x transformers' time ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    for title, runs in zip(("probe", "transformers"), zip(*pairs, strict=True), strict=True):
        seconds, peak = statistics.median(each.seconds for each in runs), max(each.megabytes for each in runs)
        print(f"  {title:14} {seconds:5.1f} s {peak:6,.0f} MB", flush=True)


def memory(scratch: Path, title: str, config: dict[str, object], depths: tuple[int, ...], *flags: str) -> None:
    peaks = []
    for depth in depths:
        model = make(scratch / "model", config | {"num_hidden_layers": depth})
        result = run([*GPTQKIT, "probe", model, "--quiet", *flags])
        peaks.append(result.megabytes)
        print(
            f"{title}, {depth:2} layers ({size_of(model) / 1e6:5,.0f} MB on disk): {result.seconds:5.1f} s,"
            f" peak {result.megabytes:6,.0f} MB, {peaks[-1] / peaks[0]:.2f}x the first",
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
    if unknown := set(sections) - {"speed", "depth", "large"}:
        parser.error(f"no section {unknown.pop()!r}")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch = Path(folder)
        if "speed" in sections:
            speed(scratch, arguments.model, arguments.repeats)
        if "depth" in sections:
            narrow = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
            memory(scratch, "width 1024", LLAMA_7B | narrow | {"num_key_value_heads": 8}, (4, 16, 64))
        if "large" in sections:
            memory(scratch, "layers of a 32B model", QWEN_32B, (1, 3))
            memory(scratch, "layers of a 106B MoE", MOE_106B, (1, 2))


if __name__ == "__main__":
    main()
