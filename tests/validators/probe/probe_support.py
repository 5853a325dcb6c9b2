"""Small models for the probe's tests, made and run by transformers itself."""

import json
import math
import re
import shutil

import numpy as np
import torch
import transformers
from support import dequantize, edit_tensors, load, quantize, read_json, write_checkpoint
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gptqkit import cli
from gptqkit.validators.probe.passages import BUNDLED

VOCABULARY = 512
OLD_VLLM = {"engine": "vllm@0.6.4", "gpu": "v100"}
UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"


def train_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([paragraph for text in BUNDLED.values() for paragraph in text], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def fresh_model(kind, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    sizes |= {"intermediate_size": 256, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | tokens | changes)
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
    config = read_json(path / "config.json")
    theta = (config.get("rope_parameters") or {}).get("rope_theta")
    (path / "config.json").write_text(json.dumps(config | ({"rope_theta": theta} if theta else {})))  # for old engines
    return path


def rewritten(source, path, tensors, config):
    write_checkpoint(path, tensors, config)
    for file in source.glob("tokenizer*"):
        shutil.copyfile(file, path / file.name)
    return path


def quantized(dense, path, bits=4, group_size=32, act_order=False):
    tensors, config = load(dense), read_json(dense / "config.json")
    for name in [name for name in tensors if re.search(r"\.\d+\..*weight", name)]:
        if tensors[name].ndim == 2 and len(tensors[name]) % 32 == 0:
            weight = tensors.pop(name).astype(np.float32)
            weight = weight if config["model_type"] == "gpt2" else weight.T
            order = np.random.default_rng(0).permutation(len(weight)) if act_order else None
            parts = quantize(weight, bits, group_size, order=order)
            tensors |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
    label = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": True, "desc_act": act_order}
    return rewritten(dense, path, tensors, config | {"quantization_config": label})


def loaded_whole(packed, path):
    """The checkpoint as transformers runs it, dequantized without gptqkit."""
    tensors, config = load(packed), read_json(packed / "config.json")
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


def command(capsys, *arguments):
    """The exit code, standard output and standard error."""
    capsys.readouterr()
    return cli.run(list(map(str, arguments))), *capsys.readouterr()
