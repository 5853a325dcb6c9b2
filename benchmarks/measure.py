"""Time whole processes, and make the checkpoints that they run on."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

GPTQKIT = [sys.executable, "-m", "gptqkit"]

LLAMA_7B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "num_hidden_layers": 10,
    "vocab_size": 512,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def experts(hidden: int, width: int, count: int, layers: int) -> dict[str, object]:
    return LLAMA_7B | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "num_attention_heads": hidden // 128,
        "num_key_value_heads": 1,
        "moe_intermediate_size": width,
        "num_experts": count,
        "num_experts_per_tok": 8,
        "num_hidden_layers": layers,
    }


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float


def run(command: list[object], check: bool = True) -> Run:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if check and process.returncode:
        raise SystemExit(f"{command} exited with {process.returncode}")
    return Run(time.perf_counter() - started, usage.ru_maxrss / 1000)


def make(path: Path, config: dict[str, object], **settings: object) -> Path:
    """In a process of its own: a child's peak memory starts from its parent's."""
    if not (path / "config.json").exists():
        script = f"write_sample(Path({str(path)!r}), {config!r}, **{settings!r})"
        imports = "from pathlib import Path; from gptqkit.converter.sample import write_sample"
        run([sys.executable, "-c", f"{imports}; {script}"])
    return path


def clear(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def durable_copy(source: Path, target: Path) -> Run:
    clear(target)
    result = run(["sh", "-c", 'cp -r "$0" "$1" && sync', source, target])
    clear(target)
    return result


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
