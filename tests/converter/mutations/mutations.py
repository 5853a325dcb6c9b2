"""A mistake for each writer, packer and rewrite, with a conversion that runs into it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from mutating import does_nothing, first_two_swapped, in_part, one_bit_off, one_code_off, stating, then, without
from mutation_sources import UP
from support import DOWN

from gptqkit.formats.dtypes import BFLOAT16
from gptqkit.formats.layouts.turbomind.joins import halves_apart
from gptqkit.formats.rewrite_kinds import RewriteKind
from gptqkit.formats.tensor import mapped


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
