"""Speed and memory, as ratios measured in one run: against a copy and other tools, or against an earlier commit."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from against_commit import compare
from checkpoints import FOUR_GIGABYTES, LARGE_EXPERTS, LLAMA_7B, ONE_405B_LAYER, SMALL_EXPERTS, Config, make, moe_config
from measure import (
    GPTQKIT,
    LAB,
    ROOT,
    Run,
    best_cpu_seconds,
    best_seconds,
    clear,
    compile_bytecode,
    durable_copy,
    floor,
    output_of,
    peak_megabytes,
    run,
    size_of,
)

SECTIONS = ("layouts", "vllm", "experts", "rewrites", "validate", "memory", "widest")
LAYOUTS = ("marlin", "exllama", "turbomind", "rocm")
ACT_ORDER_LAYOUTS = ("marlin", "exllama", "rocm")
JOBS = (2, 8, 64)
QWEN_VOCABULARY = 152064
# A packed module has four tensors. An expert has three modules. A layer also has four of attention, four norms and
# a router.
TENSORS_OF_AN_EXPERT = 3 * 4
OTHER_TENSORS_OF_A_LAYER = 4 * 4 + 4 + 1

# Prints the bytes a second at which vLLM's own code repacks one of Llama-7B's MLP matrices.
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


def show(title: str, result: str) -> None:
    print(f"{title:44} {result}", flush=True)


class Bench:
    """Each name in SECTIONS is a method that measures and prints."""

    def __init__(self, scratch: Path, repeats: int) -> None:
        self.scratch = scratch
        self.repeats = repeats
        self.output = scratch / "output"

    def model(self, name: str = "llama", config: Config = LLAMA_7B, **quantization: object) -> Path:
        return make(self.scratch / name, config, **quantization)

    def convert(self, source: Path, *flags: str) -> Run:
        clear(self.output)
        return run([*GPTQKIT, "convert", source, self.output, *flags])

    def against_floor(self, title: str, source: Path, *flags: str, copied: Path | None = None) -> None:
        """Time a conversion against the floor and the bare copy of its source, or of `copied`.

        The three take turns, so that a slow spell of the machine hits all of them.
        """
        self.convert(source, *flags)  # fills the caches
        copied = copied or source
        conversions = []
        floors = []
        copies = []
        for _ in range(self.repeats):
            conversions.append(self.convert(source, *flags))
            if copied != self.output:
                clear(self.output)
            # Pages that were just freed cost far less than others on a virtual machine. This leaves the next two some.
            copies.append(durable_copy(copied, self.scratch / "copy"))
            floors.append(floor(copied, self.scratch / "copy"))
            copies.append(durable_copy(copied, self.scratch / "copy"))
        ours = best_seconds(conversions)
        least = best_seconds(floors)
        copy = best_seconds(copies)
        gigabytes = size_of(copied) / 1e9
        figures = (
            f"{ours:5.2f} s",
            f"{ours / least:4.2f}x the floor ({least:.2f} s)",
            f"{ours / copy:4.2f}x the copy ({gigabytes / copy:.1f} GB/s)",
            f"{best_cpu_seconds(conversions) / gigabytes:4.2f} CPU s/GB",
            f"{peak_megabytes(conversions):.0f} MB",
        )
        show(title, "  ".join(figures))

    def fastest(self, *command: object) -> float:
        """A short command's best time, in seconds."""
        return best_seconds(run(command) for _ in range(self.repeats))

    def layouts(self) -> None:
        """Each kernel's layout, on 4 GB."""
        in_order = self.model("llama-4gb", FOUR_GIGABYTES)
        for layout in LAYOUTS:
            self.against_floor(f"--to {layout}", in_order, "--to", layout)
        act_order = self.model("act-order-4gb", FOUR_GIGABYTES, act_order=True)
        for layout in ACT_ORDER_LAYOUTS:
            self.against_floor(f"--to {layout}, act-order", act_order, "--to", layout)

    def widest(self) -> None:
        """Peak memory on one layer of the largest dense model, in act-order."""
        source = self.model("405b-layer", ONE_405B_LAYER, act_order=True)
        requests = [("--to", layout) for layout in ACT_ORDER_LAYOUTS]
        requests.append(("--for", "vllm", "--act-order", "plugin", "--tp", "8"))
        for flags in requests:
            peaks = [self.convert(source, *flags, "--jobs", str(jobs)).megabytes for jobs in JOBS]
            shown = [f"{peak:.0f} MB at --jobs {jobs}" for jobs, peak in zip(JOBS, peaks, strict=True)]
            show(" ".join(flags), ", ".join(shown))

    def vllm(self) -> None:
        """Marlin's layout against vLLM's repack for a CPU."""
        title = "against vLLM CPU repack"
        if not LAB.exists():
            show(title, f"skipped, there is no {LAB}")
            return
        printed = output_of(["bash", LAB, "vllm", "python", "-c", VLLM_REPACK])
        theirs = float(printed.split()[-1])
        source = self.model()
        seconds = best_seconds(self.convert(source, "--to", "marlin") for _ in range(self.repeats))
        ours = size_of(source) / seconds
        show(title, f"{ours / theirs:5.1f}x faster ({ours / 1e6:.0f}, {theirs / 1e6:.0f} MB/s)")

    def memory(self) -> None:
        """Peak memory, as the model grows deeper and as its dense tensors grow."""
        sources = {
            "10 layers": self.model(),
            "100 layers": self.model("deep", LLAMA_7B | {"num_hidden_layers": 100}),
            "two 1.2 GB embeddings": self.model(
                "wide", LLAMA_7B | {"num_hidden_layers": 1, "vocab_size": QWEN_VOCABULARY}
            ),
        }
        for title, source in sources.items():
            peaks = []
            for layout in LAYOUTS:
                conversion = self.convert(source, "--to", layout)
                peaks.append(f"{layout} {conversion.megabytes:.0f}")
            show(f"peak MB, {title}", ", ".join(peaks))

    def experts(self) -> None:
        """Many matrices, where the cost of each tensor counts."""
        sources = {
            "1,152 experts of 2048 x 768": self.model("large-experts", LARGE_EXPERTS),
            "12,288 experts of 512 x 256": self.model("small-experts", SMALL_EXPERTS),
        }
        for title, source in sources.items():
            for layout in ("marlin", "rocm"):
                self.against_floor(f"--to {layout}, {title}", source, "--to", layout)

    def rewrites(self) -> None:
        """Each rewrite of `convert --for` against the floor of its output, which may be far larger than its source."""

        def measure(title: str, source: Path, engine: str, *flags: str) -> None:
            self.against_floor(f"--for: {title}", source, "--for", engine, *flags, copied=self.output)

        measure("to AWQ", self.model("asymmetric", symmetric=False), "vllm")
        measure("widen 3 bits", self.model("3-bit", bits=3), "vllm")
        measure("split groups", self.model("per-channel", group_size=-1), "lmdeploy")
        measure("pad for TP 8", self.model(), "vllm", "--tp", "8")
        act_order = self.model("act-order", act_order=True)
        measure("fold for the plugin at TP 2", act_order, "vllm", "--act-order", "plugin", "--tp", "2")
        for mode in ("dense", "requantize"):
            measure(f"--act-order {mode}", act_order, "vllm", "--act-order", mode)

    def validate(self) -> None:
        """`validate` against a checksum, and `--headers-only` against the time to start up."""
        source = self.model()
        whole = self.fastest(*GPTQKIT, "validate", source)
        checksum = self.fastest("sha256sum", *source.iterdir())
        show("validate", f"{whole / checksum:5.2f}x sha256sum ({whole:.2f} s, {checksum:.2f} s)")

        headers = self.fastest(*GPTQKIT, "validate", source, "--headers-only")
        start_up = self.fastest(*GPTQKIT, "--help")
        show("validate --headers-only", f"{headers / start_up:5.2f}x --help ({headers:.2f} s, {start_up:.2f} s)")

        experts = 256
        for layers in (4, 16, 33):
            source = self.model(f"headers-{layers}", moe_config(hidden=128, width=128, experts=experts, layers=layers))
            tensors = layers * (experts * TENSORS_OF_AN_EXPERT + OTHER_TENSORS_OF_A_LAYER)
            extra = self.fastest(*GPTQKIT, "validate", source, "--headers-only") - start_up
            show(f"  with {tensors:,} tensors", f"{1e6 * extra / tensors:5.1f} microseconds a tensor")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all need 50 GB of disk")
    parser.add_argument("--against", metavar="COMMIT", help="compare with this commit instead; needs 6 GB of disk")
    parser.add_argument("--scratch", type=Path, help="keep the checkpoints here, on the disk that you want to measure")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    if arguments.against and arguments.sections:
        parser.error("--against has its own list of commands, and takes no sections")
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    compile_bytecode(ROOT)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(arguments.scratch or temporary).resolve()
        bench = Bench(scratch, arguments.repeats)
        print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
        if arguments.against:
            compare(arguments.against, scratch, arguments.repeats)
            return
        for section in arguments.sections or SECTIONS:
            getattr(bench, section)()
        clear(bench.output)


if __name__ == "__main__":
    main()
