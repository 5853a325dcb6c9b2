"""The quantization keys that gptqkit reads, and those that its producers' sources show to be harmless.

The sources are GPTQModel 7.7, AutoGPTQ 0.7, AutoRound 0.16, optimum 2.3, transformers 5, AutoAWQ 0.2, Quark 0.13 and
compressed-tensors 0.20. A few keys are from their earlier releases.
"""

import re
from typing import Any

from gptqkit.formats.containers.json_file import Json, as_bool, as_int, as_object

# AutoRound marks weights or activations that it left in floats by giving them this many bits, or more.
FLOAT_BITS = 16


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# How the weights are stored. Every output states these afresh, from its tensors.
_READ = _words("""
    quant_method checkpoint_format format version is_marlin_format packing_format pack_dtype
    bits group_size sym zero_point desc_act static_groups lm_head
    modules_to_not_convert modules_in_block_to_quantize model_file_base_name
    quantization_status ignore targets weights strategy actorder
    format_version layout modules
""")
# Who made it, and from what.
_PROVENANCE = _words("""
    provider autoround_version transformers_version model_name_or_path global_compression_ratio
    dataset tokenizer pad_token_id batch_size train_bs nsamples n_samples seqlen model_seqlen
    block_name_to_quantize module_name_preceding_first_block to_quant_block_names quant_block_list supported_types
""")
# How the codes and scales were found. The stored tensors hold the whole result.
_CALIBRATION = _words("""
    damp_percent damp_auto_increment true_sequential act_group_aware mse hessian fallback failsafe
    v2 v2_alpha v2_memory_device gptaq gptaq_alpha gptaq_memory_device foem smooth smoother weight_only
    iters lr minmax_lr amp gradient_accumulate_steps scale_dtype zp_dtype observer observer_kwargs
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input enable_full_range
    enable_alg_ext disable_opt_rtn scale_search_chunked_activations
""")
# How the producer used its machine, and which kernel a loader should prefer.
_RUNNING = _words("""
    device low_gpu_mem_usage low_cpu_mem_usage enable_torch_compile cache_block_outputs parallel_packing pack_impl
    offload_to_disk offload_to_disk_path backend runtime_format use_cuda_fp16 use_exllama disable_exllama
    exllama_config max_input_length do_fuse fuse_max_seq_len modules_to_fuse run_compressed use_optimized_inference
""")
_KNOWN_AT_ANY_VALUE = _READ | _PROVENANCE | _CALIBRATION | _RUNNING

# Features that are harmless while they are switched off.
FEATURES = _words("""
    rotation rotation_config rotation_configs spinquant_config hadamard_config transform_config adapter
    activation input_activations output_activations kv_cache_scheme static_kv_dtype static_attention_dtype
    dynamic awq_gemm_checkpoint
""")
# Keys that are harmless at one value.
_USUAL_VALUES = {"type": "int", "pack_method": "reorder", "weight_format": "real_quantized", "min_kv_scale": 0}
# AutoRound's keys that mean something only while another key is set.
_DETAILS = {
    "static_kv_granularity": "static_kv_dtype",
    "static_attention_granularity": "static_attention_dtype",
    "super_group_size": "super_bits",
}
_ACTIVATION_KEYS = _words("act_bits act_data_type act_group_size act_sym act_dynamic")
_INTEGER_TYPE = re.compile(r"(opt_)?(rtn_)?int\d*(_a?sym)?")


def is_known(key: str, settings: Json) -> bool:
    """Whether a key of these settings is read or harmless. The settings have their usual spellings."""
    value = settings[key]
    if key in _KNOWN_AT_ANY_VALUE or value in (None, {}, []):
        return True
    if key in FEATURES:
        return value == "" or as_bool(value) is False
    if key in _USUAL_VALUES:
        return bool(value == _USUAL_VALUES[key])
    if key in _DETAILS:
        return not settings.get(_DETAILS[key])
    if key in _ACTIVATION_KEYS:
        return _means_floats(settings.get("act_bits", FLOAT_BITS))
    if key == "data_type":
        return bool(_INTEGER_TYPE.fullmatch(str(value))) or _means_floats(settings.get("bits"))
    if key == "sparsity_config":
        # Stored dense, a sparse model's zeros are among its weights.
        return as_object(value).get("format") in (None, "dense")
    return False


def _means_floats(bits: Any) -> bool:
    number = as_int(bits)
    return number is not None and number >= FLOAT_BITS
