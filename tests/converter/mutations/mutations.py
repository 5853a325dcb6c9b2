"""A mistake for each writer, packer and rewrite, with a conversion that runs into it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import damage
import numpy as np
from family_cases.stacked import GPT_OSS, LLAMA4
from family_cases.tiny import Tiny
from mutating import does_nothing, first_two_swapped, in_part, one_bit_off, one_code_off, stating, then, without
from support import DOWN, LLAMA, MIXTRAL, PHI3, QWEN2, copy_of, make_checkpoint, quantize, write_checkpoint
from tiny_models import quantized_folder

import gptqkit
from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.layouts.turbomind.joins import halves_apart
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import mapped

ONE_LAYER = {"num_hidden_layers": 1}
PLAIN = LLAMA | ONE_LAYER
UP = "model.layers.0.mlp.up_proj"


@dataclass(frozen=True)
class Source:
    """`settings` holds the arguments of `make`, and `edit` changes what that wrote."""

    settings: dict = field(default_factory=dict)
    config: dict = field(default_factory=lambda: PLAIN)
    edit: Callable = damage.unchanged
    make: Callable = make_checkpoint


def _shuffle_down(tensors):
    tensors[f"{DOWN}.g_idx"] = np.random.default_rng(0).permutation(tensors[f"{DOWN}.g_idx"])


def _split_gate_up(tensors):
    for name in [name for name in tensors if "gate_up_proj" in name]:
        whole = tensors.pop(name)
        gate, up = (whole, whole) if name.endswith("g_idx") else np.split(whole, 2, axis=1)
        tensors[name.replace("gate_up", "gate")] = gate
        tensors[name.replace("gate_up", "up")] = up


def _ask_for_a_rescale(folder):
    advice = {"rescale": [{"module": DOWN, "group": 1, "exponent": 1}]}
    folder.with_name("probe.json").write_text(json.dumps(advice))


def _awq_with_activation_scales(path, config):
    """A GPT-NeoX, whose AWQ loader divides the MLP's activations by `act.scales`."""
    random = np.random.default_rng(0)
    layer = "gpt_neox.layers.0"
    tensors = {}
    for name in ("gpt_neox.embed_in", "embed_out"):
        tensors[f"{name}.weight"] = random.normal(0, 0.5, (128, 256)).astype(np.float16)
    for name in ("gpt_neox.final_layer_norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        tensors[f"{name}.weight"] = np.ones(256, np.float16)
        tensors[f"{name}.bias"] = np.zeros(256, np.float16)
    for name, sizes in _NEOX_SIZES.items():
        parts = quantize(random.normal(0, 0.05, sizes))
        parts["bias"] = random.normal(0, 0.05, sizes[1]).astype(np.float16)
        tensors |= {f"{layer}.{name}.{part}": values for part, values in parts.items()}
    assert gptqkit.convert(write_checkpoint(path.with_name("gptq"), tensors, config), path, to="awq").ok
    (path / "gptqkit.json").unlink()
    damage.add(f"{layer}.mlp.act.scales", np.repeat([4, 0.5], 256).astype(np.float16))(path)
    return path


def _with_experts_apart(path, config):
    return copy_of(quantized_folder(Tiny(config | ONE_LAYER)), path)


# Its gate_up_proj is square, so that no shape gives a missing transpose away.
_SQUARE_GATE_UP = LLAMA4 | {"intermediate_size": 64}
_NEOX_SIZES = {
    "attention.query_key_value": (256, 768),
    "attention.dense": (256, 256),
    "mlp.dense_h_to_4h": (256, 512),
    "mlp.dense_4h_to_h": (512, 256),
}
_NEOX = {key: value for key, value in PLAIN.items() if key != "num_key_value_heads"} | {
    "architectures": ["GPTNeoXForCausalLM"],
    "model_type": "gpt_neox",
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}
_NEW_ROPE = {key: value for key, value in PLAIN.items() if key != "rope_theta"}
_NEW_ROPE["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}

SOURCES = {
    "symmetric": Source(edit=damage.write("notes.txt", b"kept as it is")),
    "asymmetric": Source({"sym": False}),
    "act-order": Source({"sym": False, "act_order": True, "group_size": 64}),
    "symmetric act-order": Source({"act_order": True}),
    "v2": Source({"v2": True}),
    "2 bits": Source({"bits": 2}),
    "3 bits": Source({"bits": 3, "sym": False}),
    "8 bits": Source({"bits": 8}),
    "one group": Source({"group_size": -1}),
    "zero points of 0": Source({"sym": False, "v2": True}, edit=damage.assign(f"{DOWN}.qzeros", (0, 0), 0)),
    "experts": Source({"sym": False}, MIXTRAL),
    "renamed experts": Source(config=MIXTRAL, edit=damage.GPTQMODEL_NAMES),
    "gate and up apart": Source(config=PHI3 | ONE_LAYER, edit=damage.tensors(_split_gate_up)),
    "odd sizes": Source({"sym": False}, QWEN2 | ONE_LAYER | {"intermediate_size": 384, "vocab_size": 129}),
    "off the tiles": Source({"group_size": 32}, PLAIN | {"intermediate_size": 480}),
    "short last group": Source(config=PLAIN | {"intermediate_size": 488}),
    "shuffled down": Source(edit=damage.together(damage.tensors(_shuffle_down), damage.label(desc_act=True))),
    "one dense module": Source(edit=damage.together(damage.unpacked(UP), damage.label(dynamic={f"-:{UP}": {}}))),
    "packed head": Source(edit=damage.together(damage.packed("lm_head"), damage.label(lm_head=True))),
    "zero bias": Source(config=QWEN2 | ONE_LAYER, edit=damage.add(f"{UP}.bias", np.zeros(512, np.float16))),
    "large enough for the loops": Source(config=PLAIN | {"intermediate_size": 2048}),
    "activation scales": Source(config=_NEOX, make=_awq_with_activation_scales),
    "GPT-OSS": Source(config=GPT_OSS, make=_with_experts_apart),
    "Llama 4": Source(config=_SQUARE_GATE_UP, make=_with_experts_apart),
    "packed embedding": Source(config=PLAIN | {"vocab_size": 256}, edit=damage.packed("model.embed_tokens")),
    "new rope": Source(config=_NEW_ROPE),
    "overflowing": Source(edit=_ask_for_a_rescale),
}


@dataclass(frozen=True)
class Mutation:
    """Converting `source` with `request` must fail once `mistake` is planted in `target`."""

    source: str
    request: dict
    target: str
    mistake: Callable
    rewrite: RewriteKind | None = None  # the one that it spoils


def to(layout, **options):
    return {"to": layout, **options}


# Mistakes


def _plus_one(real, *arguments):
    real(*arguments)
    arguments[-1][:] += 1


def _result_one_bit_off(real, *arguments):
    """For a compiled loop, which fills its last argument."""
    real(*arguments)
    arguments[-1].reshape(-1)[0] ^= 1


def _reshaped(real, matrix):
    return np.ascontiguousarray(matrix).reshape(matrix.shape[::-1])


def _towards_zero(real, values, dtype):
    return real((values.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32), dtype)


def _ties_away_from_zero(real, values, dtype):
    return real((values.astype(np.float32).view(np.uint32) | 1).view(np.float32), dtype)


def _last_bit_dropped(real, values, *arguments):
    """A conversion of 16-bit floats that loses their last bit."""
    if values.itemsize == 2:
        values = (values.view(np.uint16) & 0xFFFE).view(values.dtype)
    return real(values, *arguments)


def _last_value_set(values):
    changed = values.copy()
    changed[-1:, -1:].view(f"u{values.itemsize}")[:] |= 1
    return changed


def _padding_set(real, values, *sizes):
    padded = real(values, *sizes)
    has_padding = not padded[-1:, -1:].view(f"u{padded.itemsize}").any()
    return _last_value_set(padded) if has_padding else padded


def _padded_inputs_set(real, read, module, start, stop):
    band = real(read, module, start, stop)
    return replace(band, codes=_last_value_set(band.codes)) if stop > module.inputs else band


def _not_interleaved(real, geometry, rank):
    columns = real(geometry, rank)
    return columns._replace(query=halves_apart(columns.query, geometry.head_dim))


def _with_every_tensor_changed(draft):
    tensors = {name: mapped(tensor, tensor.dtype, one_bit_off) for name, tensor in draft.model.tensors.items()}
    return draft.with_weights(draft.model.linears, tensors)


def _without_any_bias(draft):
    tensors = {name: tensor for name, tensor in draft.model.tensors.items() if not name.endswith(".bias")}
    return draft.with_weights(draft.model.linears, tensors)


def _with_w1_and_w3_swapped(draft):
    linears = dict(draft.model.linears)
    for gate in [name for name in linears if name.endswith(".w1")]:
        up = gate.replace(".w1", ".w3")
        linears[gate] = replace(draft.model.linears[up], name=gate)
        linears[up] = replace(draft.model.linears[gate], name=up)
    return draft.with_weights(linears, draft.model.tensors)


def _with_another_theta(draft):
    return draft.with_config(draft.model.config.with_setting("rope_theta", 10000.0))


def _only_down(replacements):
    return {DOWN: replacements[DOWN]}


def _in_weights_of_groups(**changes):
    """The mistake of changing a compressed-tensors group's `weights`."""
    return then(lambda group: group | {"weights": group["weights"] | changes})


def _in_section(section, **changes):
    """The mistake of changing a section of config.yaml."""
    return then(lambda sections: sections | {section: sections[section] | changes})


def _in_table(**changes):
    return then(lambda table: {name: entry | changes for name, entry in table.items()})


def _last_byte_lost(real, writer, file, offset, data):
    real(writer, file, offset, memoryview(bytes(data)[:-1] + b"\0") if len(data) else data)


def _copy_damaged(real, file, path):
    digest = real(file, path)
    path.write_bytes(path.read_bytes().upper())
    return digest


def _with_metadata_of_its_own_kind(real, members):
    """Our parser takes empty metadata of any type. The library wants a mapping."""
    return real(['"__metadata__":[]', *members[1:]])


def _header_overwritten(real, writer, file, offset, block):
    """The metadata's name is spoilt, after the header has been read and before the file is complete."""
    real(writer, file, 12, np.frombuffer(b"M", np.uint8))
    real(writer, file, offset, block)


def _with_an_extra_tensor(real, members):
    return real([*members, '"model.rotary_emb.inv_freq":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'])


# The functions

KERNEL_PACK = "formats.layouts.codec:KernelCodec.pack"
GPTQ_PACK = "formats.layouts.gptq:GptqCodec.pack"
GPTQ_CONFIG = "formats.layouts.gptq_config:gptq_config"
GROUP_CONFIG = "formats.layouts.compressed_tensors_config:_config_group"
TABLE = "formats.layouts.prepacked:Prepacked._table"
TURBOMIND = "formats.layouts.turbomind"
WORKSPACE = to("turbomind", tp=2)
VLLM = {"engine": "vllm"}
RESCALED = to("gptq", rescale_from="probe.json")
REQUANTIZED = VLLM | {"act_order": "requantize"}
ONE_BIT_OFF = then(one_bit_off)


def _only_for(codec_name, part):
    """A mistake in one part, made by one of the codecs that share a `pack`."""

    def mistake(real, codec, layer, spec):
        parts = real(codec, layer, spec)
        if codec.name == codec_name:
            parts[part] = one_bit_off(parts[part])
        return parts

    return mistake


# Each codec, with a source and a layout that use it, its `pack`, and the parts that it writes for that source.
_USUAL_PARTS = ("codes", "scales", "zeros")
CODECS = {
    "gptq": ("act-order", "gptq", GPTQ_PACK, (*_USUAL_PARTS, "g_idx")),
    "gptq-v2": ("act-order", "gptq-v2", GPTQ_PACK, (*_USUAL_PARTS, "g_idx")),
    "awq": ("asymmetric", "awq", "formats.layouts.awq:AwqCodec.pack", _USUAL_PARTS),
    "compressed-tensors": (
        "act-order",
        "compressed-tensors",
        "formats.layouts.compressed_tensors:CompressedTensorsCodec.pack",
        (*_USUAL_PARTS, "g_idx", "shape"),
    ),
    "turbomind": ("asymmetric", "turbomind", f"{TURBOMIND}.codec:TurboMindCodec.pack", _USUAL_PARTS),
    "marlin": ("act-order", "marlin", KERNEL_PACK, (*_USUAL_PARTS, "perm")),
    "marlin-original": ("symmetric", "marlin", KERNEL_PACK, ("codes", "scales")),
    "marlin-moe-w13": ("experts", "marlin", KERNEL_PACK, _USUAL_PARTS),
    "marlin-moe-w2": ("experts", "marlin", KERNEL_PACK, _USUAL_PARTS),
    "exllama": ("act-order", "exllama", KERNEL_PACK, (*_USUAL_PARTS, "perm")),
    "rocm-triton": ("act-order", "rocm", KERNEL_PACK, (*_USUAL_PARTS, "perm")),
    "rocm-moe": ("experts", "rocm", KERNEL_PACK, _USUAL_PARTS),
    "rocm-rdna3": ("symmetric act-order", "rocm-rdna3", KERNEL_PACK, (*_USUAL_PARTS, "perm")),
    "rocm-hybrid": ("symmetric act-order", "rocm-hybrid", KERNEL_PACK, ("codes", "scales", "perm")),
}
IN_CODECS = {
    f"{codec} {part}": Mutation(source, to(layout), pack, _only_for(codec, part))
    for codec, (source, layout, pack, parts) in CODECS.items()
    for part in parts
}

IN_ARITHMETIC = {
    "dequantizer adds one": Mutation("symmetric", to("dense"), "formats.dequantize:_dequantize", _plus_one),
    "rounding truncates": Mutation("symmetric", to("dense"), "formats.dtypes:rounded", _towards_zero),
    "ties go away from zero": Mutation("symmetric", to("dense"), "formats.dtypes:rounded", _ties_away_from_zero),
    "bfloat16 is one step off": Mutation(
        "symmetric", to("dense", dtype="bfloat16"), "formats.dtypes:_to_bfloat16", ONE_BIT_OFF
    ),
    "float16 in bulk": Mutation(
        "large enough for the loops", to("dense"), "formats.rounding:to_float16", _result_one_bit_off
    ),
    "bfloat16 in bulk": Mutation(
        "large enough for the loops", to("dense", dtype="bfloat16"), "formats.rounding:to_bfloat16", _result_one_bit_off
    ),
    "widening drops a bit": Mutation("symmetric", to("dense"), "formats.dtypes:widened", _last_bit_dropped),
    "midpoint is one off": Mutation(
        "symmetric", to("awq"), "formats.layer:Layer.zero_points", then(lambda zeros: zeros + 1)
    ),
    "dense midpoint is one off": Mutation(
        "symmetric", to("dense"), "formats.layer:Layer.zero_points", then(lambda zeros: zeros + 1)
    ),
    "symmetric row": Mutation("symmetric", to("exllama"), "formats.zero_points:_symmetric_row", ONE_BIT_OFF),
    "zero points' packer": Mutation("asymmetric", to("gptq"), "formats.fields:pack_rows", ONE_BIT_OFF),
    "dense is not transposed": Mutation("symmetric", to("dense"), "formats.fields:transposed", _reshaped),
    "compressed-tensors is not transposed": Mutation(
        "symmetric", to("compressed-tensors"), "formats.fields:transposed", _reshaped
    ),
    "hybrid is not transposed": Mutation("symmetric", to("rocm-hybrid"), "formats.fields:transposed", _reshaped),
    "experts are not transposed": Mutation("experts", to("rocm"), "formats.fields:transposed", _reshaped),
    "rows are not sorted": Mutation("act-order", to("marlin"), "formats.fields:gather_fields", does_nothing),
    "3 bits are not shuffled": Mutation("3 bits", to("exllama"), "formats.fields:gather_fields", does_nothing),
    "rows are sorted backwards": Mutation(
        "act-order", to("marlin"), "formats.layer:sorting_order", then(lambda order: order[::-1].copy())
    ),
}

IN_PACKERS = {
    "exllama is not shuffled": Mutation("2 bits", to("exllama"), "formats.layouts.exllama:shuffle", does_nothing),
    "AWQ is not interleaved": Mutation("asymmetric", to("awq"), "formats.layouts.awq:_evens_first", does_nothing),
    "4-bit tiles": Mutation("symmetric", to("marlin"), "formats.layouts.marlin_loops:tile_4bit", _result_one_bit_off),
    "8-bit tiles": Mutation("8 bits", to("marlin"), "formats.layouts.marlin_loops:tile_8bit", _result_one_bit_off),
    "8 bits along outputs": Mutation(
        "8 bits", to("rocm"), "formats.layouts.along_outputs:_spread_bytes", _result_one_bit_off
    ),
    "grouped scales": Mutation("symmetric", to("marlin"), "formats.layouts.marlin_codec:permute_grouped", does_nothing),
    "single scales": Mutation("one group", to("marlin"), "formats.layouts.marlin_codec:permute_single", does_nothing),
    "tile padding": Mutation("off the tiles", to("marlin"), "formats.layouts.marlin_codec:_padded", _padding_set),
    "two inputs change places": Mutation("act-order", to("exllama"), KERNEL_PACK, in_part("perm", first_two_swapped)),
}

IN_WORKSPACES = {
    "k and v change places": Mutation(
        "odd sizes",
        WORKSPACE,
        f"{TURBOMIND}.writer:_QkvColumns.fuse",
        lambda real, columns, arrays: real(columns, [arrays[0], arrays[2], arrays[1]]),
    ),
    "q is not interleaved": Mutation("odd sizes", WORKSPACE, f"{TURBOMIND}.writer:_qkv_columns", _not_interleaved),
    "every rank gets the first heads": Mutation(
        "odd sizes", WORKSPACE, f"{TURBOMIND}.writer:_qkv_columns", lambda real, geometry, rank: real(geometry, 0)
    ),
    "padded rows": Mutation("odd sizes", WORKSPACE, f"{TURBOMIND}.writer:_padded_band", _padded_inputs_set),
    "padded columns": Mutation("odd sizes", WORKSPACE, f"{TURBOMIND}.writer:_columns", _padding_set),
    "padded vocabulary": Mutation(
        "odd sizes",
        WORKSPACE,
        f"{TURBOMIND}.writer:_Writer._padded_vocabulary_blocks",
        then(lambda blocks: [block if block.any() else block + 1 for block in blocks]),
    ),
    "norms and biases": Mutation("odd sizes", WORKSPACE, f"{TURBOMIND}.writer:_Writer._as_float16", ONE_BIT_OFF),
    "config.yaml's theta": Mutation(
        "odd sizes", WORKSPACE, f"{TURBOMIND}.config_yaml:_rope_settings", stating(rope_theta=5e5)
    ),
    "config.yaml's epsilon": Mutation(
        "odd sizes", WORKSPACE, f"{TURBOMIND}.config_yaml:_sections", _in_section("model_config", norm_eps=1e-5)
    ),
    "config.yaml's routing": Mutation(
        "experts", WORKSPACE, f"{TURBOMIND}.config_yaml:_mlp_settings", stating(experts_per_token=1)
    ),
    "config.yaml's symmetry": Mutation(
        "odd sizes", WORKSPACE, f"{TURBOMIND}.config_yaml:_sections", _in_section("model_config", model_format="gptq")
    ),
}

IN_CONFIGS = {
    "bits": Mutation("symmetric", to("gptq"), GPTQ_CONFIG, stating(bits=8)),
    "group_size": Mutation("symmetric", to("gptq"), GPTQ_CONFIG, stating(group_size=64)),
    "sym": Mutation("asymmetric", to("gptq"), GPTQ_CONFIG, stating(sym=True)),
    "desc_act": Mutation("act-order", to("gptq"), GPTQ_CONFIG, stating(desc_act=False)),
    "v1 called v2": Mutation("v2", to("gptq"), GPTQ_CONFIG, stating(checkpoint_format="gptq_v2", format="gptq_v2")),
    "v2 half called v1": Mutation("symmetric", to("gptq-v2"), GPTQ_CONFIG, stating(format="gptq")),
    "lm_head": Mutation("packed head", to("gptq"), GPTQ_CONFIG, stating(lm_head=False)),
    "a dense module is not excluded": Mutation(
        "one dense module", to("gptq"), GPTQ_CONFIG, without("dynamic", "modules_in_block_to_quantize")
    ),
    "a packed module is excluded": Mutation("symmetric", to("gptq"), GPTQ_CONFIG, stating(dynamic={f"-:{UP}": {}})),
    "a packed module is not listed": Mutation(
        "symmetric", to("gptq"), GPTQ_CONFIG, stating(modules_in_block_to_quantize=[["mlp.up_proj"]])
    ),
    "AWQ's group_size": Mutation(
        "asymmetric", to("awq"), "formats.layouts.awq:Awq.quantization_config", stating(group_size=64)
    ),
    "AWQ's zero_point": Mutation(
        "asymmetric", to("awq"), "formats.layouts.awq:Awq.quantization_config", stating(zero_point=False)
    ),
    "Marlin's group_size": Mutation(
        "symmetric", to("marlin"), "formats.layouts.marlin:OriginalMarlin.quantization_config", stating(group_size=-1)
    ),
    "num_bits": Mutation("act-order", to("compressed-tensors"), GROUP_CONFIG, _in_weights_of_groups(num_bits=8)),
    "symmetric": Mutation("act-order", to("compressed-tensors"), GROUP_CONFIG, _in_weights_of_groups(symmetric=True)),
    "actorder": Mutation("act-order", to("compressed-tensors"), GROUP_CONFIG, _in_weights_of_groups(actorder=None)),
    "the table's sym": Mutation("act-order", to("exllama"), TABLE, _in_table(sym=True)),
    "the table's act_order": Mutation("act-order", to("exllama"), TABLE, _in_table(act_order=False)),
    "the table's group_size": Mutation("act-order", to("exllama"), TABLE, _in_table(group_size=128)),
    "a setting of the model": Mutation(
        "symmetric", to("gptq"), "formats.config:ModelConfig.to_json", stating(rms_norm_eps=1e-5)
    ),
}

_HEADER = "formats.containers.safetensors_file:_encode_header"
IN_FILES = {
    "a write loses its last byte": Mutation(
        "symmetric", to("gptq"), "formats.containers.offset_writer:OffsetWriter._write", _last_byte_lost
    ),
    "a block is not stored": Mutation(
        "symmetric", to("gptq"), "formats.containers.offset_writer:OffsetWriter.put", does_nothing
    ),
    "a write lands in the header": Mutation(
        "symmetric", to("gptq"), "formats.containers.offset_writer:OffsetWriter.put", _header_overwritten
    ),
    "only our parser takes the header": Mutation("symmetric", to("gptq"), _HEADER, _with_metadata_of_its_own_kind),
    "the header has an inert tensor more": Mutation("symmetric", to("gptq"), _HEADER, _with_an_extra_tensor),
    "the index names the wrong shard": Mutation(
        "symmetric",
        to("gptq", max_shard_size="200KB"),
        "formats.containers.index_file:dump_index",
        lambda real, files, size: real(files | {"lm_head.weight": max(files.values())}, size),
    ),
    "a copy is damaged": Mutation("symmetric", to("gptq"), "converter.pipeline:_copy", _copy_damaged),
}


def _rewrite(kind, source, request, target, mistake):
    return Mutation(source, request, target, mistake, RewriteKind(kind))


_REWRITES = "converter.rewrites"
IN_REWRITES = {
    "absorb multiplies the scales": _rewrite(
        "absorb",
        "activation scales",
        to("gptq"),
        f"{_REWRITES}.absorb:_with_divided_scales",
        lambda real, linear, divisors: real(linear, 1 / divisors),
    ),
    "absorb multiplies the dense weight": _rewrite(
        "absorb",
        "activation scales",
        to("dense"),
        f"{_REWRITES}.absorb:_divided_weight",
        lambda real, model, down, divisors, dtype: real(model, down, 1 / divisors, dtype),
    ),
    "cast of tensors": _rewrite(
        "cast",
        "symmetric",
        to("gptq", dtype="bfloat16"),
        f"{_REWRITES}.cast:cast_tensors",
        then(_with_every_tensor_changed),
    ),
    "cast truncates": _rewrite(
        "cast",
        "symmetric",
        to("gptq", dtype="bfloat16"),
        "formats.dtypes:_to_bfloat16",
        lambda real, values: (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16),
    ),
    "drops true biases": _rewrite(
        "drop-inert", "zero bias", {"to": "gptq"}, f"{_REWRITES}.drop_inert:drop_inert", then(_without_any_bias)
    ),
    "fold leaves the feeders": _rewrite(
        "fold", "shuffled down", to("awq"), "formats.transforms:take_outputs", does_nothing
    ),
    "fold leaves down's codes": _rewrite(
        "fold", "shuffled down", to("awq"), "formats.fields:gather_fields", does_nothing
    ),
    "fold flips a bit": _rewrite(
        "fold", "shuffled down", to("awq"), "formats.transforms:take_inputs", then(one_code_off)
    ),
    "legacy theta": _rewrite(
        "legacy-rope",
        "new rope",
        {"engine": "vllm@0.6.4"},
        f"{_REWRITES}.legacy_rope:add_legacy_rope",
        then(_with_another_theta),
    ),
    "mirror keeps the signs": _rewrite(
        "mirror", "zero points of 0", to("gptq"), "formats.transforms:_negated", does_nothing
    ),
    "pad with weights": _rewrite(
        "pad",
        "short last group",
        VLLM,
        f"{_REWRITES}.pad:_first_then_padding",
        then(lambda index: np.maximum(index, 0)),
    ),
    "relabel keeps v2's zero points": _rewrite(
        "relabel",
        "v2",
        to("gptq"),
        "formats.zero_points:encode",
        lambda real, zeros, bits, shape, offset: real(zeros, bits, shape, 0),
    ),
    "rename swaps w1 and w3": _rewrite(
        "rename", "renamed experts", VLLM, f"{_REWRITES}.rename:restore_names", then(_with_w1_and_w3_swapped)
    ),
    "up before gate": _rewrite(
        "rename", "gate and up apart", VLLM, f"{_REWRITES}.rename:_side_by_side", lambda real, gate, up: real(up, gate)
    ),
    "requantize is one step off": _rewrite(
        "requantize", "symmetric act-order", REQUANTIZED, f"{_REWRITES}.requantize:_requantized", then(one_code_off)
    ),
    "rescale leaves up": _rewrite(
        "rescale", "overflowing", RESCALED, f"{_REWRITES}.rescale:_rescaled_mlp", then(_only_down)
    ),
    "split groups flips a bit": _rewrite(
        "split-groups",
        "one group",
        to("turbomind"),
        "formats.transforms:split_groups",
        then(lambda layer: replace(layer, scales=one_bit_off(layer.scales))),
    ),
    "stack has up before gate": _rewrite(
        "stack-experts",
        "Llama 4",
        to("dense"),
        f"{_REWRITES}.stack_experts:_joined",
        lambda real, parts, interleaved: real(parts[::-1], interleaved),
    ),
    "stack is not interleaved": _rewrite(
        "stack-experts",
        "GPT-OSS",
        to("dense"),
        f"{_REWRITES}.stack_experts:_joined",
        lambda real, parts, interleaved: real(parts, interleaved=False),
    ),
    "stack is not transposed": _rewrite(
        "stack-experts",
        "Llama 4",
        to("dense"),
        f"{_REWRITES}.stack_experts:_is_turned",
        lambda real, shape, stacking: real(shape, stacking) and shape[0] != shape[1],
    ),
    "stack has its experts backwards": _rewrite(
        "stack-experts",
        "GPT-OSS",
        to("dense"),
        f"{_REWRITES}.stack_experts:_stack",
        lambda real, experts, *arguments: real(experts[::-1], *arguments),
    ),
    "square embedding is transposed": _rewrite(
        "store-dense",
        "packed embedding",
        to("dense"),
        "formats.dequantize:dense_blocks",
        lambda real, layer, dtype, inputs_first: real(layer, dtype, inputs_first=False),
    ),
    "dense is one step off": _rewrite(
        "store-dense",
        "packed head",
        to("awq"),
        "formats.dequantize:dense_blocks",
        then(lambda blocks: map(one_bit_off, blocks)),
    ),
    "widen flips a bit": _rewrite("widen", "3 bits", to("marlin"), "formats.transforms:_recode", _result_one_bit_off),
}

MUTATIONS = IN_CODECS | IN_ARITHMETIC | IN_PACKERS | IN_WORKSPACES | IN_CONFIGS | IN_FILES | IN_REWRITES
