"""Pairs of configs over the same tiny weights, each judged by transformers' logits and by `verify`.

`python tests/validators/proof/settings_sweep.py [FAMILY...]` runs them all. The suite runs a seeded part.
"""

import copy
import json
import os
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

import gptqkit
from gptqkit.formats.architectures.meta_model import quiet_transformers

PROMPT = torch.randint(3, 50, (1, 40), generator=torch.Generator().manual_seed(0))
IMAGE_TOKEN = 60
# Two spellings of one function differ by rounding, which stays far below this share of the largest logit.
TOLERANCE = 2e-5
MAX_PARAMETERS = 2_000_000

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MLP = SIZES | {"intermediate_size": 48}
GROUPED = MLP | {"num_key_value_heads": 2}
HEADS = GROUPED | {"head_dim": 8}
WINDOW = {"sliding_window": 6}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SWITCHED = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
ROUTED |= {"n_group": 2, "topk_group": 1}
LATENT = MLP | ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}

FAMILIES = {
    "llama": GROUPED,
    "mistral": GROUPED | WINDOW,
    "qwen2": GROUPED | SWITCHED,
    "qwen3": HEADS,
    "gemma": HEADS,
    "gemma2": HEADS | WINDOW | {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": HEADS | MIXED | {"query_pre_attn_scalar": 8},
    "phi": GROUPED,
    "phi3": GROUPED | WINDOW,
    "cohere": GROUPED,
    "cohere2": GROUPED | MIXED,
    "granite": GROUPED,
    "olmo": GROUPED | {"clip_qkv": 1.0},
    "olmo2": GROUPED,
    "stablelm": GROUPED | {"num_attention_heads": 2},
    "starcoder2": GROUPED | WINDOW,
    "glm4": HEADS,
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "gpt2": SIZES,
    "gpt_neox": MLP | {"num_attention_heads": 2},
    "opt": SIZES | {"ffn_dim": 48},
    "mixtral": GROUPED | LOCAL_EXPERTS,
    "qwen2_moe": GROUPED | SHARED,
    "qwen3_moe": GROUPED | EXPERTS,
    "olmoe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": HEADS | LOCAL_EXPERTS | WINDOW | {"swiglu_limit": 1.0},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "glm4_moe": HEADS | ROUTED,
    "qwen3_next": GROUPED | SHARED | DELTA,
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "llava": {
        "text_config": GROUPED | {"model_type": "llama"},
        "vision_config": TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": IMAGE_TOKEN,
    },
    "gemma3": {
        "text_config": HEADS | MIXED | {"query_pre_attn_scalar": 8},
        "vision_config": TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN,
    },
    "qwen2_vl": {"text_config": GROUPED | MROPE, "vision_config": QWEN_TOWER, "image_token_id": IMAGE_TOKEN},
}
# Settings that no tiny run can show at work, each with the reason. To call such a pair different is no false alarm.
UNSEEN = {
    "video_token_id": "the prompt has no video",
}


class Pair(NamedTuple):
    """Two configs, and what sets the second apart."""

    change: str
    first: dict
    second: dict


class Outcome(NamedTuple):
    """What the two judges said of a pair. `logits` is "same", "different" or "unloadable"."""

    family: str
    change: str
    logits: str
    verdict: str

    @property
    def is_silent_pass(self):
        return self.logits == "different" and self.verdict != "different"

    @property
    def is_false_alarm(self):
        is_unseen = any(key in self.change for key in UNSEEN)
        return self.logits == "same" and self.verdict == "different" and not is_unseen


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def other_values(key, value):
    """Values that a setting could have instead."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 if value > 1 else value + 1]
    if isinstance(value, float):
        return [0.1 if "eps" in key else value / 2]
    if key == "layer_types":
        return [value[::-1], ["full_attention"] * len(value)]
    if "act" in key and isinstance(value, str):
        return ["relu", {"silu": "swish", "gelu_new": "gelu_pytorch_tanh"}.get(value, "silu")]
    if value is None and ("softcapping" in key or key == "clip_qkv"):
        return [1.0]
    if value is None and key == "sliding_window":
        return [6]
    return []


def level_pairs(level, aliases):
    """Each setting of one level dropped, nulled, changed and respelled."""
    for key, value in level.items():
        if key in ("model_type", "architectures", "transformers_version") or key.endswith("_config"):
            continue
        yield Pair(f"{key} dropped", level, without(level, key))
        if value is not None:
            yield Pair(f"{key} null", level, level | {key: None})
        for other in other_values(key, value):
            yield Pair(f"{key} = {other}", level, level | {key: other})
    for alias, key in aliases.items():
        if key in level:
            yield Pair(f"{key} as {alias}", level, without(level, key) | {alias: level[key]})
    for key, value in {"sliding_window": 6, "final_logit_softcapping": 1.0, "partial_rotary_factor": 0.5}.items():
        if key not in level:
            yield Pair(f"{key} added", level, level | {key: value})
    if level.get("rope_parameters"):
        yield from rope_pairs(level)


def rope_pairs(level):
    """The rotation in the old spelling and the new, alike and not."""
    rope = level["rope_parameters"]
    bare = without(level, "rope_parameters")
    if "full_attention" in rope:
        old = bare | {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
        linear = {"rope_type": "linear", "factor": 8.0}
        scaled = level | {"rope_parameters": rope | {"full_attention": rope["full_attention"] | linear}}
        yield Pair("old rope keys", level, old)
        yield Pair("another local theta", level, old | {"rope_local_base_freq": 50.0})
        yield Pair("old scaling", scaled, old | {"rope_scaling": linear})
        yield Pair("scaling beside", scaled, level | {"rope_scaling": linear})
        yield Pair("scaling dropped", scaled, old)
        return
    rope = rope | {"rope_theta": 500.0}
    new = level | {"rope_parameters": rope}
    yarn = level | {"rope_parameters": rope | YARN}
    old_yarn = without(rope, "rope_theta") | YARN
    dynamic = level | {"rope_parameters": rope | {"rope_type": "dynamic", "factor": 4.0}}
    yield Pair("another theta", level, level | {"rope_parameters": rope | {"rope_theta": 50.0}})
    yield Pair("old theta", new, bare | {"rope_theta": 500.0})
    yield Pair("overruled old theta", new, new | {"rope_theta": 50.0})
    yield Pair("yarn added", new, yarn)
    yield Pair("old yarn", yarn, bare | {"rope_theta": 500.0, "rope_scaling": old_yarn})
    yield Pair("yarn beside", yarn, new | {"rope_scaling": old_yarn})
    yield Pair("yarn's default stated", yarn, level | {"rope_parameters": rope | YARN | {"beta_fast": 32.0}})
    yield Pair("yarn in a shorter context", yarn, yarn | {"max_position_embeddings": 24})
    yield Pair("dynamic in a shorter context", dynamic, dynamic | {"max_position_embeddings": 24})


def pairs_of(parsed):
    """Every pair made from a model's config."""
    base = json.loads(parsed.to_json_string())
    yield from level_pairs(base, parsed.attribute_map)
    for key in parsed.sub_configs_defaults:
        for pair in level_pairs(base[key], getattr(parsed, key).attribute_map):
            yield Pair(f"{key}: {pair.change}", base | {key: pair.first}, base | {key: pair.second})
    if "text_config" in base:
        text = without(base["text_config"], "model_type")
        yield Pair("decoder flattened", base, text | without(base, "text_config"))
        yield Pair("decoder repeated on top", base, text | base)
        for key, value in {"rms_norm_eps": 0.1, "rope_theta": 50.0}.items():
            nested = base | {"text_config": base["text_config"] | {key: value}}
            yield Pair(f"{key} moved to the top", nested, base | {key: value})


class Oracle:
    """One family's weights, and the logits that transformers gets from them under any config."""

    def __init__(self, family, folder):
        self.folder = folder
        self.is_multimodal = "vision_config" in FAMILIES[family]
        self.config = transformers.AutoConfig.for_model(family, **copy.deepcopy(FAMILIES[family]))
        model = self.build(self.config)
        self.config.architectures = [type(model).__name__]
        # Weights this large let windows, caps and rotations show in the logits.
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.data += 0.5
        self.weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if model.config.tie_word_embeddings:
            del self.weights["lm_head.weight"]
        self.inputs = self.inputs_for(family, generator)
        save_file(self.weights, folder / "model.safetensors", {"format": "pt"})
        self.checkpoints = {}
        self.logits = {}

    def build(self, config):
        auto = transformers.AutoModelForImageTextToText if self.is_multimodal else transformers.AutoModelForCausalLM
        return auto.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()

    def inputs_for(self, family, generator):
        ids = PROMPT.clone()
        if not self.is_multimodal:
            return {"input_ids": ids}
        ids[0, 2:6] = IMAGE_TOKEN
        if family != "qwen2_vl":
            return {"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
        return {
            "input_ids": ids,
            "pixel_values": torch.randn(16, 24, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        }

    def checkpoint(self, config):
        """The folder that holds the weights with this config."""
        text = json.dumps(config)
        if text not in self.checkpoints:
            folder = self.folder / str(len(self.checkpoints))
            folder.mkdir()
            (folder / "config.json").write_text(text)
            os.link(self.folder / "model.safetensors", folder / "model.safetensors")
            self.checkpoints[text] = folder
            try:
                self.logits[folder] = self.run(folder)
            except Exception:  # transformers refuses the config, or the weights do not fit it
                self.logits[folder] = None
        return self.checkpoints[text]

    def run(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        with torch.device("meta"):  # a dropped size falls back to that of a model with billions of weights
            if self.build(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                return None
        model = self.build(config)
        missing, unexpected = model.load_state_dict(self.weights, strict=False)
        tied = {"lm_head.weight"} if config.tie_word_embeddings else set()
        if unexpected or set(missing) - tied:
            return None
        with torch.no_grad():
            return model(**self.inputs, use_cache=False).logits

    def compare(self, first, second):
        left = self.logits[first]
        right = self.logits[second]
        if left is None or right is None:
            return "unloadable"
        return "same" if (left - right).abs().max() <= TOLERANCE * left.abs().max() else "different"


def sweep(family, folder, sample=None):
    """The outcomes of a family's pairs: all of them, or a seeded `sample`."""
    outcomes = []
    with quiet_transformers():
        oracle = Oracle(family, folder)
        pairs = list(pairs_of(oracle.config))
        assert oracle.run(oracle.checkpoint(pairs[0].first)) is not None
        if sample:
            pairs = random.Random(family).sample(pairs, sample)
        for pair in pairs:
            first = oracle.checkpoint(pair.first)
            second = oracle.checkpoint(pair.second)
            report = gptqkit.verify(first, second, jobs=1)
            verdict = report.proof.verdict if report.ok else "different"
            outcomes.append(Outcome(family, pair.change, oracle.compare(first, second), verdict))
    return outcomes


def main(families):
    """Print each wrong outcome, then the counts. Returns the exit code."""
    counts = Counter()
    wrong = Counter({"passed but different": 0, "failed but the same": 0})
    for family in families:
        with tempfile.TemporaryDirectory() as folder:
            outcomes = sweep(family, Path(folder))
        for outcome in outcomes:
            counts[outcome.logits, outcome.verdict] += 1
            if outcome.is_silent_pass or outcome.is_false_alarm:
                wrong["passed but different" if outcome.is_silent_pass else "failed but the same"] += 1
                print(outcome, flush=True)
        print(f"{family}: {len(outcomes)} pairs", flush=True)
    for (logits, verdict), count in sorted(counts.items()):
        print(f"logits {logits}, verdict {verdict}: {count}")
    print(f"{counts.total()} pairs in {len(families)} families: {dict(wrong)}")
    return 1 if wrong.total() else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(FAMILIES)))
