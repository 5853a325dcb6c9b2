"""The tests' side of `plugin_worker`, and the references that they compare with."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
import support

import gptqkit

HERE = Path(__file__).parent
TOKENS = np.random.default_rng(0).integers(3, 128, 24).tolist()
STOCK = {"VLLM_PLUGINS": "judge"}  # only the stand-in platform, where there is one
# One group, so that one process runs them all and one vLLM is in memory at a time.
ENGINE_TESTS = [pytest.mark.engines, pytest.mark.xdist_group("plugin")]

# vLLM has a model of its own for these. It runs Llama and Qwen2 through transformers' code.
QWEN3 = support.LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 64}
QWEN3 |= {"num_hidden_layers": 1}
QWEN3_MOE = QWEN3 | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
QWEN3_MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
EXPERTS = "model.layers.0.mlp.experts"


class EngineError(Exception):
    """What vLLM raised."""


class Worker:
    """A process in vLLM's environment that runs functions on request. `log` is what the last one printed."""

    def __init__(self, python, modules, log_file, environment):
        ours, theirs = socket.socketpair()
        self._modules = modules
        self._log_file = log_file
        self.log = ""
        with theirs, log_file.open("w") as output:
            self._process = subprocess.Popen(
                [*python, HERE / "plugin_worker.py", str(theirs.fileno()), *modules],
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                cwd=log_file.parent,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def __call__(self, function, env=None, **arguments):
        start = self._log_file.stat().st_size
        try:
            self._connection.send((self._modules[-1], function, arguments, env or {}))
            if not self._connection.poll(900):
                self.close()
                pytest.fail("vLLM did not answer")
            succeeded, result = self._connection.recv()
        finally:
            self.log = self._log_file.read_bytes()[start:].decode(errors="replace")
            print(self.log[-8000:])
        if not succeeded:
            raise EngineError(result)
        return result

    def notes(self):
        return re.findall(r"\] (gptqkit: .*)", self.log)

    def close(self):
        self._connection.close()
        stop(self._process)


def stop(process):
    """End a process that leads its own group, and its children."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def converted(source, name, **options):
    destination = source.with_name(f"{source.name}-{name}")
    report = gptqkit.convert(source, destination, **options)
    assert report.ok, report.findings
    return destination


def pack_head(source):
    """Quantize the checkpoint's head, in act-order."""
    with support.edit_tensors(source) as tensors:
        weight = tensors.pop("lm_head.weight").T.astype(np.float32)
        order = np.random.default_rng(1).permutation(len(weight))
        tensors |= {f"lm_head.{part}": values for part, values in support.quantize(weight, order=order).items()}
    support.set_label(source, lm_head=True)


def follow_advice(message, destination):
    """Run the first `gptqkit convert` that an error names."""
    _, *arguments = shlex.split(re.search(r"`(gptqkit convert [^`]*)`", message)[1])
    suggested = Path(arguments[2])
    assert suggested.name.startswith(Path(arguments[1]).name) and not suggested.exists()
    arguments[2] = str(destination)
    done = subprocess.run([sys.executable, "-m", "gptqkit", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return destination


def true_weights(source):
    """[K, N] in float32 by module, for a checkpoint from `support.make_checkpoint`."""
    tensors = support.load(source)
    quantization = support.read_json(source / "config.json")["quantization_config"]
    is_v2 = quantization["checkpoint_format"] == "gptq_v2"
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    return {name: support.dequantize(tensors, name, is_v2) for name in modules}


def reference_logprobs(source):
    """transformers in float32, on weights that none of gptqkit's code has touched."""
    weights = true_weights(source)
    dense = {f"{name}.weight": weight.T for name, weight in weights.items()}
    for name, tensor in support.load(source).items():
        module, _, suffix = name.rpartition(".")
        if module not in weights or suffix == "bias":
            dense[name] = tensor
    config = support.read_json(source / "config.json")
    del config["quantization_config"]
    return dense_logprobs(support.write_checkpoint(source.with_name(f"{source.name}-reference"), dense, config))


def dense_logprobs(path):
    import torch
    from transformers import AutoModelForCausalLM

    model, loading = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
    assert not loading["missing_keys"]
    with torch.no_grad():
        logits = model(torch.tensor([TOKENS])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].numpy()


def distance(found, expected):
    gap = float(np.abs(np.subtract(found, expected)).max())
    print(f"largest difference in log-probability: {gap:.4f}")
    return gap
