"""Speed and memory as ratios measured in one run. Usage: run.py [SECTION...] [--scratch DIR] [--repeats N]."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import GPTQKIT, LLAMA_7B, Run, clear, durable_copy, experts, make, run, size_of

LAYOUTS = ("marlin", "exllama", "turbomind", "rocm")
LAB = Path(os.environ.get("GPTQKIT_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "tools" / "lab"
VLLM_REPACK = """
import time, torch
from vllm.model_executor.layers.quantization.utils import marlin_utils_test as marlin, quant_utils
from vllm.scalar_type import scalar_types
words = torch.randint(-2**31, 2**31, (512, 11008), dtype=torch.int32)
times = []
for _ in range(3):
    started = time.perf_counter()
    codes = quant_utils.unpack_quantized_values_into_int32(words, scalar_types.uint4b8, packed_dim=0)
    marlin.marlin_weights(codes, 4096, 11008, 4, marlin.get_weight_perm(4))
    times.append(time.perf_counter() - started)
print(words.numel() * 4 / min(times))
"""


class Bench:
    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch, self.repeats, self.output = scratch, repeats, scratch / "output"

    def model(self, name: str = "llama", config: dict[str, object] = LLAMA_7B, **settings: object) -> Path:
        return make(self.scratch / name, config, **settings)

    def convert(self, source: Path, *flags: str) -> Run:
        clear(self.output)
        return run([*GPTQKIT, "convert", source, self.output, *flags])

    def against_copy(self, title: str, source: Path, *flags: str, copy_output: bool = False) -> None:
        """The two take turns, so that a slow spell of the disk hits both. The first run fills the caches."""
        self.convert(source, *flags)
        ours, copies = [], []
        for _ in range(self.repeats):
            ours.append(self.convert(source, *flags))
            copies.append(durable_copy(self.output if copy_output else source, self.scratch / "copy"))
        seconds, copy = (statistics.median(each.seconds for each in runs) for runs in (ours, copies))
        peak = max(each.megabytes for each in ours)
        print(f"{title:44} {seconds / copy:5.2f}x the copy ({seconds:.2f} s, {copy:.2f} s)  {peak:4.0f} MB", flush=True)

    def layouts(self) -> None:
        for layout in LAYOUTS:
            self.against_copy(f"--to {layout}", self.model(), "--to", layout)
        for layout in ("marlin", "exllama", "rocm"):  # TurboMind has no act-order
            self.against_copy(f"--to {layout}, act-order", self.model("act-order", act_order=True), "--to", layout)

    def vllm(self) -> None:
        if not LAB.exists():
            print(f"vLLM's repack: skipped, there is no {LAB}")
            return
        printed = subprocess.run(["bash", LAB, "vllm", "python", "-c", VLLM_REPACK], capture_output=True, check=True)
        theirs, source = float(printed.stdout.split()[-1]), self.model()
        seconds = statistics.median(self.convert(source, "--to", "marlin").seconds for _ in range(self.repeats))
        ours = size_of(source) / seconds
        print(
            f"{'against vLLM CPU repack':44} {ours / theirs:5.1f}x faster ({ours / 1e6:.0f}, {theirs / 1e6:.0f} MB/s)"
        )

    def memory(self) -> None:
        cases = {
            "10 layers": self.model(),
            "100 layers": self.model("deep", LLAMA_7B | {"num_hidden_layers": 100}),
            "two 1.2 GB embeddings": self.model("wide", LLAMA_7B | {"num_hidden_layers": 1, "vocab_size": 152064}),
        }
        for title, source in cases.items():
            peaks = ", ".join(f"{name} {self.convert(source, '--to', name).megabytes:.0f}" for name in LAYOUTS)
            print(f"{'peak MB, ' + title:44} {peaks}", flush=True)

    def experts(self) -> None:
        for title, config in {
            "1,152 experts of 2048 x 768": experts(2048, 768, 128, 3),
            "12,288 experts of 512 x 256": experts(512, 256, 256, 16),
        }.items():
            source = self.model(title.split()[0], config)
            for layout in ("marlin", "rocm"):
                self.against_copy(f"--to {layout}, {title}", source, "--to", layout)

    def rewrites(self) -> None:
        shuffled = self.model("act-order", act_order=True)
        cases = {
            "to AWQ": (self.model("asymmetric", symmetric=False), "vllm"),
            "widen 3 bits": (self.model("3-bit", bits=3), "vllm"),
            "split groups": (self.model("per-channel", group_size=-1), "lmdeploy"),
            "pad for TP 8": (self.model(), "vllm", "--tp", "8"),
            **{f"--act-order {x}": (shuffled, "vllm", "--act-order", x) for x in ("plugin", "dense", "requantize")},
        }
        for title, (source, *flags) in cases.items():
            self.against_copy(f"--for: {title}", source, "--for", *flags, copy_output=True)

    def fastest(self, *command: object) -> float:
        return min(run(list(command)).seconds for _ in range(self.repeats + 2))

    def validate(self) -> None:
        source = self.model()
        ours, theirs = self.fastest(*GPTQKIT, "validate", source), self.fastest("sha256sum", *source.iterdir())
        print(f"{'validate':44} {ours / theirs:5.2f}x sha256sum ({ours:.2f} s, {theirs:.2f} s)")
        ours, theirs = self.fastest(*GPTQKIT, "validate", source, "--headers-only"), self.fastest(*GPTQKIT, "--help")
        print(f"{'validate --headers-only':44} {ours / theirs:5.2f}x --help ({ours:.2f} s, {theirs:.2f} s)")
        for layers in (4, 16, 33):
            many, tensors = self.model(f"headers-{layers}", experts(128, 128, 256, layers)), layers * (256 * 12 + 21)
            extra = self.fastest(*GPTQKIT, "validate", many, "--headers-only") - theirs
            print(f"{f'  with {tensors:,} tensors':44} {1e6 * extra / tensors:5.1f} microseconds a tensor")


SECTIONS = ("layouts", "vllm", "experts", "rewrites", "validate", "memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all need 35 GB of disk")
    parser.add_argument("--scratch", type=Path, help="keep the checkpoints here, on the disk that you want to measure")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(arguments.scratch or Path(temporary), arguments.repeats)
        print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}, {size_of(bench.model()) / 1e9:.2f} GB")
        for section in arguments.sections or SECTIONS:
            getattr(bench, section)()
        clear(bench.output)


if __name__ == "__main__":
    main()
