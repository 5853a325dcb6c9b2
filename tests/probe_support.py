"""Small models for the probe's tests, made and run by transformers itself."""

import json
import math
import re
import shutil
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
from command_line import Result
from support import dequantize, edit_tensors, load, quantize, read_json, write_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gptqkit import ProbeReport, cli, probe
from gptqkit.validators.probe import run
from gptqkit.validators.probe.passages import BUNDLED
from gptqkit.validators.probe.report import Evidence

VOCABULARY = 512
OLD_VLLM = {"engine": "vllm@0.6.4", "gpu": "v100"}
OLD_VLLM_FLAGS = ("--for", "vllm@0.6.4", "--gpu", "v100")
AROUND_THE_KERNELS_LIMIT = [8, 50, 51]
UP = "model.layers.1.mlp.up_proj"
DOWN = "model.layers.1.mlp.down_proj"


def train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([paragraph for text in BUNDLED.values() for paragraph in text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def fresh_model(model_type, **changes):
    """A small model with random weights."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    sizes |= {"intermediate_size": 256, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | tokens | changes)
    )


def train(model, tokenizer):
    """A few seconds on the bundled text: enough to predict it far better than chance."""
    texts = [torch.tensor(tokenizer.encode("\n\n".join(text))) for text in BUNDLED.values()]
    # Long training gives the embeddings a shared direction. This is too short for that.
    model.get_input_embeddings().weight.data += 0.006 * torch.randn(model.config.hidden_size)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(200):
        starts = [(text, int(torch.randint(len(text) - 48, ()))) for text in texts * 3]
        batch = torch.stack([text[start : start + 48] for text, start in starts])
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def save_dense(model, tokenizer, path):
    model.half().save_pretrained(path)
    tokenizer.save_pretrained(path)
    # The class's name in transformers 4, without which the old vLLM of these tests would not start.
    settings = path / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    config = read_json(path / "config.json")
    if theta := (config.get("rope_parameters") or {}).get("rope_theta"):
        config["rope_theta"] = theta  # for old engines
    (path / "config.json").write_text(json.dumps(config))
    return path


def rewritten(source, path, tensors, config):
    """A checkpoint of these tensors, with the tokenizer of `source`."""
    write_checkpoint(path, tensors, config)
    for file in source.glob("tokenizer*"):
        shutil.copyfile(file, path / file.name)
    return path


def quantized(dense, path, bits=4, group_size=32, act_order=False):
    """A GPTQ copy of a dense checkpoint, rounded to nearest."""
    tensors = load(dense)
    config = read_json(dense / "config.json")
    for name in [name for name in tensors if re.search(r"\.\d+\..*weight", name)]:
        if tensors[name].ndim == 2 and len(tensors[name]) % 32 == 0:
            weight = tensors.pop(name).astype(np.float32)
            weight = weight if config["model_type"] == "gpt2" else weight.T
            order = np.random.default_rng(0).permutation(len(weight)) if act_order else None
            parts = quantize(weight, bits, group_size, order=order)
            tensors |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
    quantization = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True, "desc_act": act_order}
    return rewritten(dense, path, tensors, config | {"quantization_config": quantization})


def loaded_whole(packed, path):
    """The checkpoint as transformers runs it, dequantized without gptqkit."""
    tensors = load(packed)
    config = read_json(packed / "config.json")
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        weight = dequantize(tensors, module)
        tensors[f"{module}.weight"] = weight if config["model_type"] == "gpt2" else weight.T
        for part in ("qweight", "qzeros", "scales", "g_idx"):
            del tensors[f"{module}.{part}"]
    del config["quantization_config"]
    return from_pretrained(write_checkpoint(path, tensors, config))


def from_pretrained(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


def log_probabilities(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def perplexity(model, ids):
    return math.exp(-log_probabilities(model, ids)[range(len(ids) - 1), ids[1:]].mean())


def multiply(folder, factors):
    """Multiply tensors in place, each by its factor."""
    with edit_tensors(folder) as tensors:
        for name, factor in factors.items():
            tensors[name] = (tensors[name].astype(np.float32) * factor).astype(tensors[name].dtype)


def scramble(folder, *names, axis=-1):
    with edit_tensors(folder) as tensors:
        for name in names:
            tensors[name] = np.random.default_rng(0).permutation(tensors[name], axis=axis)


def finding(report, rule):
    (found,) = (finding for finding in report.findings if finding.rule == rule)
    return found


def module_result(report, name):
    (found,) = (result for result in report.modules if result.module == name)
    return found


def tighten(folder, to, up=UP, down=DOWN, rows=slice(None)):
    """Grow the activations into `down` until the bound on its headroom is `to`. The function stays about the same."""
    factor = module_result(probe(folder, length=AROUND_THE_KERNELS_LIMIT, **OLD_VLLM), down).headroom / to
    tensors = load(folder)
    factors = np.ones(tensors[f"{up}.scales"].shape[1])
    factors[rows] = factor
    # The norms undo a larger residual stream, and it keeps the scales of `down` from vanishing.
    writers = ("embed_tokens.weight", "o_proj.scales", "down_proj.scales", "w2.scales")
    multiply(folder, {name: factor / 64 for name in tensors if name.endswith(writers)})
    multiply(folder, {f"{up}.scales": factors, f"{down}.scales": 1 / factor})


def server_agrees_at(report):
    """The lengths at which the server was compared and never departed."""
    agrees = {result.tokens for result in report.prompts if result.server_agrees}
    departs = {result.tokens for result in report.prompts if result.server_agrees is False}
    return agrees - departs


@dataclass
class Probed:
    """A report, and the records that it was made from."""

    report: ProbeReport
    evidence: Evidence

    @property
    def is_sound(self):
        """Whether the run vouches for the checkpoint itself, whatever an engine or a server does with it."""
        has_errors = any(fault.is_error for fault in self.evidence.checkpoint_faults())
        return self.evidence.reference.vouches and not has_errors

    def fault(self, rule):
        """The one fault of this rule."""
        faults = self.evidence.checkpoint_faults() + self.evidence.engine_faults()
        (found,) = (fault for fault in faults if fault.rule.name == rule)
        return found


def probed(source, **arguments):
    """Probe a checkpoint that runs, and keep the evidence."""
    with mock.patch.object(run, "assemble_report", wraps=run.assemble_report) as assemble:
        report = probe(source, **arguments)
    (evidence,) = (argument for argument in assemble.call_args.args if isinstance(argument, Evidence))
    return Probed(report, evidence)


def command(capsys, *arguments):
    """Run the command line in this process."""
    capsys.readouterr()
    exit_code = cli.run([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    return Result(exit_code, captured.out, captured.err)
