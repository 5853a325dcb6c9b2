"""Whether this vLLM has the internals that the plugin was written against."""

import importlib
import inspect
import logging
from importlib import metadata

TESTED = "0.35.0"
_KERNELS = "vllm.model_executor.kernels.linear"
_METHODS = "vllm.model_executor.layers.quantization"
_EXPERT_CALL = "self layer x topk_weights topk_ids shared_experts shared_experts_input"
# A changed argument list is the usual sign that a kernel wants other tensors.
_ARGUMENTS = {
    (_KERNELS, "MPLinearLayerConfig"): (
        "full_weight_shape partition_weight_shape weight_type act_type group_size zero_points out_type"
    ),
    (_KERNELS, "MPLinearKernel"): "c w_q_param_name w_s_param_name w_zp_param_name",
    (f"{_METHODS}.utils.marlin_utils", "apply_gptq_marlin_linear"): (
        "input weight weight_scale weight_zp workspace wtype output_size_per_partition input_size_per_partition bias"
        " use_fp32_reduce"
    ),
    (f"{_METHODS}.auto_gptq", "AutoGPTQMoEMethod._setup_kernel"): "self layer",
    (f"{_METHODS}.auto_gptq", "AutoGPTQMoEMethod.apply"): _EXPERT_CALL,
    (f"{_METHODS}.moe_wna16", "MoeWNA16Method"): "quant_config moe",
    (f"{_METHODS}.moe_wna16", "MoeWNA16Method.apply"): _EXPERT_CALL,
}


class LoadError(RuntimeError):
    """The plugin cannot serve this checkpoint exactly. The message says what to do instead."""


def installed_version() -> str:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return "of unknown version"


def mismatch(detail: str) -> str:
    return (
        f"gptqkit: its plugin cannot serve act-order or pre-packed checkpoints on vLLM {installed_version()}, whose"
        f" internals differ from those of {TESTED} ({detail}). Install vllm=={TESTED}, upgrade gptqkit, or run"
        " `gptqkit convert SRC DST --for vllm` for a checkpoint that needs no plugin."
    )


def require_known_internals() -> None:
    try:
        for (module, name), expected in _ARGUMENTS.items():
            found = importlib.import_module(module)
            for attribute in name.split("."):
                found = getattr(found, attribute)
            if list(inspect.signature(found).parameters) != expected.split():  # type: ignore[arg-type]
                raise LoadError(mismatch(f"{name} takes other arguments"))
        for module in ("linear", "experts"):
            importlib.import_module(f"gptqkit.serving.{module}")
    except (ImportError, AttributeError, TypeError) as error:
        raise LoadError(mismatch(str(error))) from None
    if installed_version().partition("+")[0] != TESTED:
        logging.getLogger("vllm.gptqkit").warning(
            "gptqkit: the plugin is tested with vLLM %s, not %s. Check the answers with `gptqkit probe`.",
            TESTED,
            installed_version(),
        )
