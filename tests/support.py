"""Checkpoints for tests, made and read with plain NumPy and the safetensors library: none of gptqkit's codecs."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

from gptqkit.formats.architectures.table import build_blueprint
from gptqkit.formats.config import ModelConfig
from gptqkit.formats.faults import CheckpointError
from gptqkit.formats.sources.resolve import resolve
from gptqkit.formats.workers import Workers
from gptqkit.validators.arguments import read_options
from gptqkit.validators.audit import audit_folder
from gptqkit.validators.scan import scan

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("GPTQKIT_SHARED", ROOT.parent / "shared")).resolve()
DAMAGED = ("autogptq0.7.1-llama-4bit-g128-asym-actorder-zero0", "autogptq0.7.1-llama-4bit-g128-asym-zero0")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DTYPES = {"F16": "f2", "F32": "f4", "BF16": BFLOAT16, "I8": "i1", "U8": "u1", "I16": "i2", "I32": "i4", "I64": "i8"}

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_act": "silu",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
QWEN2 = LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
PHI3 = LLAMA | {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "pad_token_id": 0, "eos_token_id": 2}
MIXTRAL = LLAMA | {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_hidden_layers": 1,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
}
Q_PROJ = "model.layers.0.self_attn.q_proj"
DOWN = "model.layers.0.mlp.down_proj"
_LEFT_DENSE = ("lm_head", "gate", "shared_expert_gate")
_WITH_OWN_INPUT = ("o_proj", "down_proj", "w2", "c_proj", "fc2")


def shared_names(folder, pattern="*"):
    """For parametrizing. Without the folder, one case remains, so that the skip is seen."""
    return sorted(path.name for path in (SHARED / folder).glob(pattern)) or ["absent"]


def pack(values, bits):
    """Pack values into int32 words down the first axis, one bit at a time."""
    stream = (values[:, None, :].astype(np.int64) >> np.arange(bits)[:, None]) & 1
    stream = stream.reshape(-1, 32, values.shape[1])
    return (stream << np.arange(32)[:, None]).sum(axis=1).astype(np.uint32).view(np.int32)


def unpack(words, bits):
    """The inverse of `pack`."""
    stream = (words.view(np.uint32)[:, None, :].astype(np.int64) >> np.arange(32)[:, None]) & 1
    return (stream.reshape(-1, bits, words.shape[1]) << np.arange(bits)[:, None]).sum(axis=1)


def quantize(weight, bits=4, group_size=128, sym=True, order=None, v2=False):
    """Round [K, N] weights to the nearest code. Returns a module's GPTQ tensors."""
    inputs = len(weight)
    top = (1 << bits) - 1
    g_idx = np.arange(inputs) // (inputs if group_size == -1 else group_size)
    if order is not None:
        g_idx = g_idx[order]
    groups = [weight[g_idx == group] for group in range(g_idx.max() + 1)]
    low = np.stack([group.min(axis=0) for group in groups])
    high = np.stack([group.max(axis=0) for group in groups])
    if sym:
        scales = (2 * np.maximum(high, -low) / top).astype(np.float16)
        zeros = np.full(scales.shape, 1 << (bits - 1))
    else:
        scales = ((high - low) / top).astype(np.float16)
        zeros = np.clip(np.rint(-low / scales), 1, top).astype(int)  # v1 cannot store 0
    codes = np.clip(np.rint(weight / scales[g_idx]) + zeros[g_idx], 0, top).astype(int)
    stored_zeros = zeros if v2 else zeros - 1
    qzeros = np.ascontiguousarray(pack(stored_zeros.T, bits).T)
    return {"qweight": pack(codes, bits), "qzeros": qzeros, "scales": scales, "g_idx": g_idx.astype(np.int32)}


def dequantize(tensors, module, v2=False):
    """A module's weights, [K, N] in float32, reading v1 zero points as the kernels do."""
    qweight, qzeros, scales, g_idx = (tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales", "g_idx"))
    bits = 32 * len(qweight) // len(g_idx)
    stored_zeros = unpack(np.ascontiguousarray(qzeros.T), bits).T
    zeros = stored_zeros if v2 else stored_zeros + 1
    return scales.astype(np.float32)[g_idx] * (unpack(qweight, bits) - zeros[g_idx]).astype(np.float32)


def make_checkpoint(path, config=LLAMA, bits=4, group_size=128, sym=True, act_order=False, v2=False, seed=0):
    """A whole model with bell-shaped weights, in plain GPTQ."""
    random = np.random.default_rng(seed)
    blueprint = build_blueprint(ModelConfig(config))
    orders = {}

    def noise(*shape):
        return 0.05 * random.standard_normal(shape, np.float32)

    def order_for(module, inputs):
        """Modules that read the same input share an order, as they do from a real quantizer."""
        if not act_order:
            return None
        block, _, leaf = module.rpartition(".")
        return orders.setdefault((block, leaf in _WITH_OWN_INPUT, inputs), random.permutation(inputs))

    tensors = {}
    for name, shape in blueprint.tensors.items():
        centre = 1 if len(shape) == 1 else 0  # a norm's weights lie near 1
        tensors[name] = (noise(*shape) + centre).astype(np.float16)
    for name, projection in blueprint.projections.items():
        leaf = name.rpartition(".")[2]
        if leaf not in _LEFT_DENSE:
            order = order_for(name, projection.inputs)
            parts = quantize(noise(projection.inputs, projection.outputs), bits, group_size, sym, order, v2)
            tensors |= {f"{name}.{part}": values for part, values in parts.items()}
        elif leaf != "lm_head" or not blueprint.tied:
            tensors[f"{name}.weight"] = noise(projection.outputs, projection.inputs).astype(np.float16)
        if projection.bias:
            tensors[f"{name}.bias"] = noise(projection.outputs).astype(np.float16)

    quantization = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": act_order,
        "checkpoint_format": "gptq_v2" if v2 else "gptq",
    }
    return write_checkpoint(path, tensors, config | {"quantization_config": quantization})


def write_checkpoint(path, tensors, config):
    path.mkdir(parents=True)
    save(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def save(tensors, file):
    save_file({name: np.asarray(values, order="C") for name, values in tensors.items()}, file, {"format": "pt"})


def load(path):
    """Every tensor of a file or a folder, through the safetensors library."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {
        name: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for file in files
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def read_json(path):
    return json.loads(path.read_text())


@contextmanager
def edit_tensors(folder):
    """Yield the tensors of the folder's one weights file, and save them afterwards."""
    (file,) = folder.glob("*.safetensors")
    tensors = load(file)
    yield tensors
    save(tensors, file)


@contextmanager
def edit_json(path):
    """Yield a JSON file's content, and save it afterwards."""
    content = read_json(path)
    yield content
    path.write_text(json.dumps(content))


def set_config(folder, **changes):
    with edit_json(folder / "config.json") as config:
        config.update(changes)


def set_label(folder, **changes):
    """Change the quantization settings in every copy."""
    with edit_json(folder / "config.json") as config:
        config["quantization_config"].update(changes)
    if (folder / "quantize_config.json").exists():
        with edit_json(folder / "quantize_config.json") as label:
            label.update(changes)


def copy_of(source, path):
    """A writable copy."""
    shutil.copytree(source, path, copy_function=shutil.copyfile)
    for folder, _, _ in os.walk(path):
        os.chmod(folder, 0o755)
    return path


def audit_of(folder, zero_rule=None, zero_format=None, headers_only=False):
    """The Audit of a checkpoint. Raises CheckpointError if it cannot be opened."""
    options = read_options(zero_rule, zero_format, headers_only)
    return audit_folder(resolve(folder, None, headers_only), options, Workers())


def faults_of(folder, **options):
    """Every Fault of an audit and a scan, or those that stopped the opening. `options` are those of `audit_of`."""
    try:
        audit = audit_of(folder, **options)
    except CheckpointError as error:
        return list(error.faults)
    return [*audit.faults, *scan(audit, Workers()).faults]


def rules(report, severity=None):
    """The names of the rules in a report, or of those with this severity."""
    return {finding.rule for finding in report.findings if severity in (None, finding.severity)}


def kinds(report):
    """The kinds of rewrite that a conversion made."""
    return {rewrite.kind for rewrite in report.rewrites}


def run_process(*arguments, env=None, **options):
    """The command in a process of its own."""
    command = [sys.executable, "-m", "gptqkit", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done
