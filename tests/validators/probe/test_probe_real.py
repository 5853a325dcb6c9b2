"""The real SmolLM2, and real vLLM on loopback."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import torch
from probe_support import OLD_VLLM, multiply, perplexity, probed, scramble, server_agrees_at
from support import copy_of, edit_json, rules, set_config, set_label
from tiny_models import loaded_model

from gptqkit import convert, probe
from gptqkit.validators.probe import run as probe_run
from gptqkit.validators.probe.completions import Server

pytestmark = [pytest.mark.engines, pytest.mark.xdist_group("probe")]

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
UP = "model.layers.11.mlp.up_proj"
DOWN = "model.layers.11.mlp.down_proj"
SERVE = "--host 127.0.0.1 --dtype float16 --enforce-eager --max-model-len 2048 --max-num-seqs 2"
SERVE += ' --kv-cache-memory-bytes 268435456 -cc {"custom_ops":["none"]}'


@contextmanager
def served(model, shared, log):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["bash", shared / "tools" / "lab", "vllm", "vllm", "serve", model, "--port", str(port), *SERVE.split()]
    environment = os.environ | {"VLLM_PLUGINS": "judge", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 600
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def serve(lab, shared, tmp_path):
    lab("vllm", "true")
    return lambda model: served(model, shared, tmp_path / "vllm.log")


def test_healthy_vllm_agrees(real, serve, monkeypatch):
    with serve(real / "smollm2-sym") as url:
        report = probe(real / "smollm2-sym", endpoint=url)
        monkeypatch.setattr(Server, "_scored", lambda *_: None)
        greedy = probe(real / "smollm2-sym", endpoint=url, length=[8, 50])
    print([result.server_gap for result in (*report.prompts, *greedy.prompts)])
    assert server_agrees_at(report) == {8, 50, 51, 1024}
    assert report.findings == ()
    assert {result.server_check for result in report.prompts} == {"logprobs"}
    assert max(result.server_gap for result in report.prompts) < 0.05
    assert server_agrees_at(greedy) == {8, 50}
    assert greedy.prompts[0].server_check == "greedy"


def test_perplexity_is_that_of_transformers(real, monkeypatch):
    """The model is quantized anew on each machine, so no fixed figure would hold."""
    prompts = []
    make_prompts = probe_run.make_prompts

    def recording(*arguments):
        prompts[:] = make_prompts(*arguments)
        return prompts

    monkeypatch.setattr(probe_run, "make_prompts", recording)
    report = probe(real / "smollm2-sym", length=[50, 51])
    reference = loaded_model(real / "smollm2-sym")
    expected = [perplexity(reference, list(prompt.ids)) for prompt in prompts]
    assert expected
    assert [result.perplexity for result in report.prompts] == pytest.approx(expected, rel=1e-4)


def test_vllm_with_the_act_order_flag_cleared_is_caught(real, serve, tmp_path, monkeypatch):
    cleared = copy_of(real / "smollm2-actorder", tmp_path / "cleared")
    set_label(cleared, desc_act=False)
    with serve(cleared) as url:
        run = probed(real / "smollm2-actorder", endpoint=url, length=[8, 50])
        report = run.report
        monkeypatch.setattr(Server, "_scored", lambda *_: None)
        greedy = probe(cleared, endpoint=url, length=50)
    print([result.server_gap for result in (*report.prompts, *greedy.prompts)], greedy.verdict)
    assert run.is_sound
    assert run.fault("server-departs").data["lengths"] == [8, 50]
    assert min(result.server_gap for result in report.prompts) > 3
    assert greedy.verdict.startswith("the checkpoint runs, but its config")
    assert "server-departs" in rules(greedy)


def test_an_overflow_in_smollm2_is_found_and_cured(real, tmp_path):
    model = copy_of(real / "smollm2-sym", tmp_path / "model")
    with edit_json(model / "config.json") as config:
        config["rope_theta"] = config["rope_parameters"]["rope_theta"]  # as the old engine reads it
    with edit_json(model / "tokenizer_config.json") as tokenizer:
        del tokenizer["extra_special_tokens"]  # a list, on which transformers 4 fails
    set_config(model, dtype="float16")
    before = probe(model, length=[8, 50], **OLD_VLLM)
    tightest = min(before.modules, key=lambda result: result.headroom)
    assert (before.findings, tightest.module) == ((), DOWN)
    assert 18_000 < 65504 / tightest.headroom < 26_000

    multiply(model, {f"{UP}.scales": 8, f"{DOWN}.scales": 1 / 8})
    run = probed(model, length=[8, 50, 51], **OLD_VLLM)
    report = run.report
    assert run.fault("kernel-overflow").tensor == f"{DOWN}.qweight"
    assert run.fault("kernel-overflow").data["lengths"] == [8, 50]
    (tmp_path / "probe.json").write_text(json.dumps(report.to_json()))
    cured = convert(model, tmp_path / "cured", **OLD_VLLM, rescale_from=tmp_path / "probe.json")
    assert cured.ok
    assert cured.proof.verdict == "equal"
    after = probe(tmp_path / "cured", length=[8, 50, 51], **OLD_VLLM)
    print(tightest, [result for result in (*report.modules, *after.modules) if result.module == DOWN], report.rescale)
    assert after.ok
    assert after.findings == ()
    assert [result.perplexity for result in after.prompts] == [result.perplexity for result in report.prompts]


def test_against_its_base_only_a_scrambled_module_is_named(real, lab, tmp_path):
    wanted = ["*.json", "*.safetensors"]
    download = f"import huggingface_hub as hub; print(hub.snapshot_download({BASE!r}, allow_patterns={wanted}))"
    base = lab("gptqmodel", "python", "-c", download).strip().splitlines()[-1]
    model = copy_of(real / "smollm2-actorder", tmp_path / "model")
    name = "model.layers.5.self_attn.k_proj.qweight"
    scramble(model, name)
    report = probe(model, length=50, against=base)
    ratios = sorted(result.error / result.expected_error for result in report.modules)
    print(ratios[0], ratios[-3:], report.kl_divergence)
    assert [(found.rule, found.tensor, found.count) for found in report.findings] == [("weight-error", name, 1)]
    assert len(ratios) == 210
    assert ratios[-2] < 3
    assert ratios[-1] > 8
