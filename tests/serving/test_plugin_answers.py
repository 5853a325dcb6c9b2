"""The whole engine, by its log-probabilities. scripts/check-gpu runs this file on a GPU."""

import json
import os
import runpy
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import support
from plugin_support import (
    ENGINE_TESTS,
    QWEN3,
    QWEN3_MOE,
    STOCK,
    TOKENS,
    EngineError,
    converted,
    dense_logprobs,
    distance,
    pack_head,
    reference_logprobs,
    stop,
)
from support import LLAMA, PHI3, QWEN2

pytestmark = ENGINE_TESTS

TOLERANCE = 0.01
SHUFFLED = {"act_order": True}
LAYOUTS = ("marlin", "exllama", "rocm", "rocm-rdna3", "rocm-hybrid")


@pytest.fixture
def score(engine, gpus):
    def run(path, tp=1, env=None):
        if 0 < gpus < tp:
            pytest.skip(f"needs {tp} GPUs")
        return engine("score", path=path, tokens=TOKENS, tp=tp, env=env)

    return run


def assert_served(result, expected):
    assert {layer["method"] for layer in result["layers"].values()} == {"GptqkitLinearMethod"}
    assert distance(result["logprobs"], expected) < TOLERANCE


def gathering(result):
    return {name.rpartition(".")[2] for name, layer in result["layers"].items() if layer["gathers_across_ranks"]}


@pytest.mark.parametrize("tp", [1, 2])
def test_act_order_is_served_unconverted_and_stays_packed(score, tmp_path, tp):
    source = support.make_checkpoint(tmp_path / "plain", QWEN2, act_order=True)
    result = score(source, tp)
    assert_served(result, reference_logprobs(source))
    assert gathering(result) == ({"o_proj", "down_proj"} if tp > 1 else set())
    stored = sum(values.nbytes for name, values in support.load(source).items() if "_proj." in name)
    assert sum(layer["bytes"] for layer in result["layers"].values()) * tp <= stored


def test_folded_down_proj_needs_no_gather(score, tmp_path):
    source = support.make_checkpoint(tmp_path / "plain", LLAMA, act_order=True, sym=False)
    result = score(converted(source, "folded", engine="vllm@0.35", act_order="plugin", tp=2), 2)
    assert_served(result, reference_logprobs(source))
    assert gathering(result) == {"o_proj"}


@pytest.mark.parametrize(
    ("layout", "tp", "config", "scheme"),
    [
        (None, 2, QWEN3 | {"num_key_value_heads": 1, "intermediate_size": 384}, SHUFFLED | {"bits": 3, "sym": False}),
        (None, 2, PHI3, SHUFFLED | {"bits": 2, "sym": False, "group_size": 32, "v2": True}),
        ("marlin", 1, QWEN3, {}),  # B and s
        ("marlin", 2, QWEN3, {}),
        ("marlin", 2, QWEN2, SHUFFLED | {"sym": False, "group_size": 64}),
        ("exllama", 1, QWEN3, {"bits": 3, "sym": False}),
        ("exllama", 2, QWEN3, SHUFFLED | {"sym": False}),
        ("rocm", 1, QWEN3, SHUFFLED | {"sym": False}),
        ("rocm", 2, QWEN3, {"group_size": -1}),
        ("rocm-rdna3", 1, QWEN3, {"group_size": 32}),
        ("rocm-hybrid", 1, QWEN3, SHUFFLED),
    ],
)
def test_answers_as_the_reference_does(engine, gpus, score, tmp_path, layout, tp, config, scheme):
    source = support.make_checkpoint(tmp_path / "plain", config, **scheme)
    result = score(converted(source, layout, to=layout) if layout else source, tp)
    assert_served(result, reference_logprobs(source))
    if layout and not gpus:
        assert sum("unpacking" in note for note in engine.notes()) == 1


@pytest.mark.parametrize(
    ("layout", "tp", "config", "scheme"),
    [
        (None, 1, QWEN3, SHUFFLED | {"bits": 8}),
        (None, 1, QWEN3, SHUFFLED | {"bits": 8, "sym": False}),
        ("marlin", 1, QWEN3 | {"hidden_size": 288, "intermediate_size": 320}, {"group_size": 32, "bits": 8}),
        ("marlin", 1, QWEN3_MOE, {"sym": False}),
        ("marlin", 2, QWEN3_MOE, {}),
        (None, 1, QWEN3_MOE, SHUFFLED),
        (None, 2, QWEN3_MOE, SHUFFLED | {"sym": False}),
        ("rocm", 1, QWEN3_MOE, SHUFFLED),
        ("rocm", 2, QWEN3_MOE, {"sym": False}),
    ],
)
def test_eight_bits_and_experts(gpus, score, tmp_path, layout, tp, config, scheme):
    if not gpus:
        pytest.skip("needs a GPU: scripts/check-gpu")
    # With every expert chosen, rounding cannot tip the router.
    source = support.make_checkpoint(tmp_path / "plain", config | {"num_experts_per_tok": 4}, **scheme)
    result = score(converted(source, layout, to=layout) if layout else source, tp)
    assert_served(result, reference_logprobs(source))


@pytest.mark.parametrize(
    "name", ["autogptq0.7.1-mistral-4bit-g32-sym-actorder", "gptqmodel-llama-4bit-g64-asym-actorder-sharded"]
)
def test_real_producers_checkpoints(score, shared, tmp_path, name):
    source = support.copy_of(shared / "checkpoints" / name, tmp_path / name)
    assert_served(score(source), dense_logprobs(converted(source, "dense", to="dense")))


def test_packed_head_with_a_padded_vocabulary(score, tmp_path):
    source = support.make_checkpoint(tmp_path / "plain", QWEN3 | {"vocab_size": 136}, act_order=True)
    pack_head(source)
    result = score(converted(source, "marlin", to="marlin"), 2)
    assert "lm_head" in result["layers"]
    assert_served(result, reference_logprobs(source))


def test_falcon_is_rearranged_as_stock_vllm_would_or_refused(score, tmp_path):
    """vLLM takes apart its interleaved query_key_value by the parameters' `output_dim`."""
    from transformers import FalconConfig, FalconForCausalLM

    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_kv_heads": 2, "num_hidden_layers": 1, "vocab_size": 128}
    config = FalconConfig(**sizes, new_decoder_architecture=True, architectures=["FalconForCausalLM"])
    random, tensors = np.random.default_rng(0), {}
    for name, parameter in FalconForCausalLM(config).named_parameters():
        values = 0.05 * random.standard_normal(parameter.shape) + ("ln_" in name and name.endswith("weight"))
        if values.ndim == 2 and ".h." in name:
            parts = support.quantize(values.T, order=random.permutation(values.shape[1]))
            tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
        else:
            tensors[name] = values.astype(np.float16)
    label = {"quant_method": "gptq", "checkpoint_format": "gptq", "bits": 4, "group_size": 128, "sym": True}
    settings = config.to_dict() | {"quantization_config": label | {"desc_act": True}}
    source = support.write_checkpoint(tmp_path / "plain", tensors, settings)
    assert_served(score(source), reference_logprobs(source))
    with pytest.raises(EngineError, match=r"query_key_value: vLLM rearranges .*gptqkit convert"):
        score(converted(source, "marlin", to="marlin"))


def test_checkpoint_that_stock_vllm_loads_is_left_alone(score, tmp_path):
    source = support.make_checkpoint(tmp_path / "plain", QWEN3, group_size=-1, act_order=True)
    with_plugin, without = score(source), score(source, env=STOCK)
    assert with_plugin["layers"] == without["layers"]
    assert {layer["method"] for layer in without["layers"].values()} == {"AutoGPTQLinearMethod"}
    assert with_plugin["logprobs"] == without["logprobs"]
    assert (len(with_plugin["imported"]), without["imported"]) == (
        3,
        [],
    )  # the package, its config and its version check


@pytest.mark.parametrize("layout", [*LAYOUTS, "B and s", "folded"])
def test_stock_vllm_fails_loudly(score, tmp_path, layout):
    source = support.make_checkpoint(tmp_path / "plain", QWEN3, group_size=128, act_order=layout != "B and s")
    options, message = {
        "B and s": ({"to": "marlin"}, r"no module or parameter named '.*\.B'"),
        "folded": ({"engine": "vllm@0.35", "act_order": "plugin"}, "desc_act"),
    }.get(layout, ({"to": layout}, "Unknown quantization method: gptqkit"))
    with pytest.raises(EngineError, match=message):
        score(converted(source, "out", **options), env=STOCK)


class Server:
    def __init__(self, vllm, path, flags, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        address = ["--host", "127.0.0.1", "--port", str(self._port)]
        with log.open("w") as output:
            command = [*vllm, "serve", path, *address, *flags]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        self._log, self._opener = log, urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def wait(self):
        deadline = time.monotonic() + 900
        while "Application startup complete" not in (log := self._log.read_text()):
            assert self.process.poll() is None and time.monotonic() < deadline, log[-6000:]
            time.sleep(0.2)

    def post(self, route, **body):
        url, headers = f"http://127.0.0.1:{self._port}/v1/{route}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body | {"temperature": 0}).encode(), headers)
        with self._opener.open(request, timeout=600) as response:
            return json.load(response)["choices"][0]


def test_vllm_serve_on_the_real_act_order_model(vllm_python, gpus, lab, real, shared, tmp_path, monkeypatch):
    model, script, scores = real / "smollm2-actorder", shared / "tools" / "score.py", tmp_path / "gptqmodel.json"
    one_thread = {"OMP_NUM_THREADS": "1"}  # more would fight the other tests for the cores
    lab("gptqmodel", "python", script, "gptqmodel", model, scores, env=one_thread)
    flags = ["--dtype", "float16", "--max-model-len", "256", "--max-num-seqs", "1"]
    flags += ["--kv-cache-memory-bytes", str(64 << 20)]
    flags += [] if gpus else ["--enforce-eager", "-cc", '{"custom_ops": ["none"]}']
    for name, value in (one_thread | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    vllm = [*vllm_python[:-1], os.fspath(Path(vllm_python[-1]).with_name("vllm"))]
    server = Server(vllm, model, flags, tmp_path / "log")
    try:
        text = runpy.run_path(script)["TEXT"]
        server.wait()
        echoed = server.post("completions", prompt=text, max_tokens=1, echo=True, logprobs=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        reply = server.post("chat/completions", messages=question, max_tokens=12)
    finally:
        stop(server.process)
    assert distance(echoed["logprobs"]["token_logprobs"][1:-1], support.read_json(scores)) < 0.06
    assert "Paris" in reply["message"]["content"]
