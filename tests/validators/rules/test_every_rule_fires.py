"""No rule is dead: each has a row that fires it.

The rules of an audit, a scan and the publishing checks have theirs in tests/rule_cases/.
The rest are raised by one command, and each has a function here that runs it and returns its report as JSON.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import damage as d
import numpy as np
import pytest
from fake_engine import FakeEngine
from lora import adapter_for, make_adapter
from mock_hub import running_hub
from rule_cases import publishing
from rule_cases.every_topic import DAMAGE
from support import DOWN, LLAMA, MIXTRAL, copy_of, make_checkpoint, run_process

import gptqkit
from gptqkit.formats.sources.folder import Folder
from gptqkit.validators.rules.catalogue import RULES

NORM = "model.norm.weight"
MLP_NORM = "model.layers.0.post_attention_layernorm.weight"
UP = "model.layers.0.mlp.up_proj"
QWEN3 = LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "head_dim": 64}
OLD_VLLM = {"engine": "vllm@0.6.4", "gpu": "v100"}
PROMPT_TOKENS = 50
PROCESSOR = "preprocessor_config.json"


def checkpoint(tmp_path, edit=d.unchanged, **settings):
    folder = make_checkpoint(tmp_path / "model", **settings)
    edit(folder)
    return folder


def validated(engine, gpu=None, tp=None, **settings):
    def run(tmp_path):
        return gptqkit.validate(checkpoint(tmp_path, **settings), engine=engine, gpu=gpu, tp=tp).to_json()

    return run


def validated_by_an_engine(answer):
    def run(tmp_path):
        python = FakeEngine(tmp_path, repr(answer)).python
        return gptqkit.validate(checkpoint(tmp_path), engine="vllm", engine_python=python).to_json()

    return run


def converted(options, edit=d.unchanged, **settings):
    def run(tmp_path):
        return gptqkit.convert(checkpoint(tmp_path, edit, **settings), tmp_path / "out", **options).to_json()

    return run


def with_adapter(command, **settings):
    """Give `command` an act-order checkpoint, an adapter for it with these settings, and a free path."""

    def run(tmp_path):
        model = checkpoint(tmp_path, act_order=True)
        return command(model, adapter_for(model, tmp_path / "lora", **settings), tmp_path / "out").to_json()

    return run


def adapter_checked(model, adapter, _):
    return gptqkit.validate(model, adapter=adapter, engine="vllm@0.29")


def adapter_carried(model, adapter, out):
    return gptqkit.convert(model, out, engine="vllm@0.35", act_order="dense", adapter=adapter)


def adapter_left_behind(model, adapter, out):
    adapter_carried(model, None, out)
    return gptqkit.validate(out, adapter=adapter)


def adapter_replaced_after_carrying(model, adapter, out):
    adapter_carried(model, adapter, out)
    make_adapter(model / "adapter", {DOWN: (512, 256)})
    return gptqkit.verify(model, out)


def verified_against(edit, first=d.unchanged):
    def run(tmp_path):
        source = checkpoint(tmp_path, first)
        other = copy_of(source, tmp_path / "other")
        edit(other)
        return gptqkit.verify(source, other).to_json()

    return run


def validated_since_a_release(edit=d.unchanged, engine=None, **settings):
    def run(tmp_path):
        old = make_checkpoint(tmp_path / "old")
        return gptqkit.validate(checkpoint(tmp_path, edit, **settings), baseline=old, engine=engine).to_json()

    return run


def validated_without_a_folder(tmp_path):
    return json.loads(run_process("validate", tmp_path / "absent", "--format", "json").stdout)


def validated_while_it_changes(tmp_path):
    folder = checkpoint(tmp_path)
    changed_files = Folder.changed_files

    def after_a_write(self):
        d.config(use_cache=False)(folder)
        return changed_files(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "changed_files", after_a_write)
        return gptqkit.validate(folder).to_json()


def uploaded_to_a_hub_that_corrupts(tmp_path):
    folder = checkpoint(tmp_path, d.ready_to_publish)
    with running_hub(tmp_path / "cache") as hub:
        hub.corrupted_file = d.FILE
        _, report = hub.run("upload", folder, "org/new")
    return report


def validated_in_an_outage(tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        hub.publish("org/model", checkpoint(tmp_path))
        hub.run("validate", "org/model")
        hub.trouble = lambda request: 503
        _, report = hub.run("validate", "org/model")
    return report


def runnable(tmp_path, edit=d.unchanged):
    """An untrained model with a tokenizer that has one token for each byte."""
    import tokenizers

    folder = checkpoint(tmp_path, edit, config=LLAMA | {"vocab_size": 256})
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    d.write("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})(folder)
    return folder


def probed(edit=d.unchanged, **options):
    def run(tmp_path):
        return gptqkit.probe(runnable(tmp_path, edit), length=PROMPT_TOKENS, **options).to_json()

    return run


def multiplied(name, factor, dtype=np.float16):
    return d.replace(name, lambda values: (values.astype(np.float32) * factor).astype(dtype))


def with_one_favourite_token(stored):
    stored["model.embed_tokens.weight"] += 300 * stored["lm_head.weight"][7]


def probed_with_headroom(wanted):
    """Grow the activations into one down_proj until the bound on its headroom is `wanted`."""

    def run(tmp_path):
        folder = runnable(tmp_path)
        before = gptqkit.probe(folder, length=PROMPT_TOKENS, **OLD_VLLM)
        (headroom,) = (module.headroom for module in before.modules if module.module == DOWN)
        multiplied(f"{UP}.scales", headroom / wanted)(folder)
        return gptqkit.probe(folder, length=PROMPT_TOKENS, **OLD_VLLM).to_json()

    return run


def probed_against_its_base_after_scrambling(tmp_path):
    folder = runnable(tmp_path)
    assert gptqkit.convert(folder, tmp_path / "base", to="dense").ok
    d.replace(f"{DOWN}.qweight", np.flip)(folder)
    return gptqkit.probe(folder, length=PROMPT_TOKENS, against=tmp_path / "base", max_kl=0).to_json()


class CertainOfEveryToken(BaseHTTPRequestHandler):
    """A completions server that gives each token of any prompt a probability of 1."""

    def do_POST(self):
        tokens = len(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"])
        choice = {"text": "", "logprobs": {"token_logprobs": [None] + [0.0] * tokens}}
        body = json.dumps({"choices": [choice], "usage": {"prompt_tokens": tokens}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def probed_against_a_wrong_server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), CertainOfEveryToken) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return probed(endpoint=f"http://127.0.0.1:{server.server_port}/v1", served_model="toy")(tmp_path)
        finally:
            server.shutdown()


COMMANDS = {
    "cannot-run": validated_without_a_folder,
    "source-changed": validated_while_it_changes,
    "hub-cache-used": validated_in_an_outage,
    "layout-unsupported": converted({"to": "awq"}, act_order=True),
    "layout-caveat": converted({"to": "exllama"}, bits=8),
    "label-corrected": converted({"to": "gptq"}, d.label(bits=8)),
    "cast-overflow": converted({"to": "turbomind"}, d.add(NORM, np.full(256, 1e6, np.float32))),
    "lossy-conversion": converted({"engine": "vllm", "act_order": "requantize"}, act_order=True),
    "weights-differ": verified_against(d.assign(f"{DOWN}.scales", (0, 0), 1)),
    "tensor-unaccounted": verified_against(d.add("model.extra.weight", np.ones(4, np.float16))),
    "setting-differs": verified_against(d.config(rope_theta=5e5)),
    "setting-one-sided": verified_against(d.config(novel_switch=3)),
    "quantization-key-lost": converted({"to": "dense"}, d.label(rotation="hadamard")),
    "clutter-left-out": converted({"to": "gptq"}, d.write("quant_log.csv", b"layer,loss")),
    "file-left-out": converted({"to": "gptq"}, d.write("model.gguf", b"GGUF")),
    "adapter-misfit": converted(
        {"engine": "vllm@0.35", "act_order": "dense"}, d.write("adapter_model.bin", b""), act_order=True
    ),
    "channels-moved": with_adapter(adapter_carried),
    "adapter-as-source": with_adapter(lambda _, adapter, __: gptqkit.validate(adapter)),
    "adapter-invalid": with_adapter(adapter_checked, r=0),
    "adapter-mismatch": with_adapter(adapter_checked, extra={"lm_head.weight": np.ones((1, 1))}),
    "adapter-unchecked": with_adapter(adapter_checked, peft_type="IA3"),
    "adapter-unserved": with_adapter(adapter_checked, use_dora=True),
    "adapter-uncarried": with_adapter(adapter_carried, peft_type="IA3"),
    "adapter-stale": with_adapter(adapter_left_behind),
    "adapter-differs": with_adapter(adapter_replaced_after_carrying),
    "tokenizer-differs": verified_against(d.write("vocab.json", {"a": 1}), first=d.write("vocab.json", {"a": 0})),
    "file-differs": verified_against(d.write(PROCESSOR, {"size": 336}), first=d.write(PROCESSOR, {"size": 224})),
    "file-unsettled": verified_against(d.write("modeling.py", b"")),
    "generation-differs": verified_against(d.write("generation_config.json", {"temperature": 0.6})),
    "tp-misaligned": validated("vllm@0.35", tp=3),
    "weights-do-not-fit": validated("vllm@0.35", gpu="sm80-1gb"),
    "act-order-unsupported": validated("vllm@0.30", act_order=True),
    "scheme-unsupported": validated("vllm@0.35", bits=3),
    "engine-cannot-load": validated("vllm@0.35", "v100"),
    "engine-defect": validated("transformers@5.25", config=MIXTRAL),
    "engine-suspect": validated("vllm@0.35", "gfx1201"),
    "engine-library-release": validated("vllm@0.22", config=LLAMA | {"rms_norm_eps": 0}),
    "engine-too-old": validated("transformers@4.50", config=QWEN3),
    "engine-version-unknown": validated("vllm@99"),
    # Between the last release that took act-order and the first that did not.
    "engine-verdict-unknown": validated("vllm@0.29.5", act_order=True),
    "dry-load-failed": validated_by_an_engine({"failure": "no torch"}),
    "draft-cannot-load": validated_by_an_engine({"draft_loads": False, "draft_problem": "it stops"}),
    "fp16-overflow": validated(**OLD_VLLM),
    "probe-untrained": probed(),
    "probe-perplexity": probed(max_perplexity=2),
    "probe-repetition": probed(d.tensors(with_one_favourite_token)),
    "probe-non-finite": probed(multiplied(MLP_NORM, 1e30, np.float32)),
    "activation-range": probed(multiplied(MLP_NORM, 1000)),
    "kernel-overflow": probed_with_headroom(0.1),
    "kernel-headroom": probed_with_headroom(1.05),
    "weight-error": probed_against_its_base_after_scrambling,
    "base-divergence": probed_against_its_base_after_scrambling,
    "server-departs": probed_against_a_wrong_server,
    "baseline-stops-serving": validated_since_a_release(engine="vllm@0.35", act_order=True),
    "baseline-loss": validated_since_a_release(d.config(max_position_embeddings=1024)),
    "baseline-changed": validated_since_a_release(group_size=64),
    "upload-mismatch": uploaded_to_a_hub_that_corrupts,
}


@pytest.mark.parametrize("rule", COMMANDS)
def test_command_raises_the_rule(tmp_path, rule):
    findings = COMMANDS[rule](tmp_path)["findings"]
    assert rule in {finding["rule"] for finding in findings}, findings


def test_every_rule_has_a_row_that_fires_it():
    damage = [*DAMAGE.values(), *publishing.DAMAGE.values()]
    assert {case.rule for case in damage} | COMMANDS.keys() == RULES.keys()
