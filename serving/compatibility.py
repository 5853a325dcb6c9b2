"""Whether this vLLM has the internals that the plugin was written against."""

import importlib
import inspect
import logging
from importlib import metadata
from operator import attrgetter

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


def convert_with(*conversions: str) -> str:
    """The advice to convert, where the checkpoint's path is not known. Each of `conversions` is the flags of one."""
    flags = " or ".join(f"`{flags}`" for flags in conversions)
    return f"Give {flags} to gptqkit's `convert` command, and serve the output."


DO_WITHOUT_PLUGIN = f"Or do without the plugin. {convert_with('--for vllm')}"


def mismatch(detail: str) -> str:
    """The message for a vLLM whose internals differ in this detail."""
    return (
        f"gptqkit: the plugin cannot serve act-order or pre-packed checkpoints on vLLM {installed_version()}, whose"
        f" internals differ from those of {TESTED} ({detail}). Install vllm=={TESTED}, or upgrade gptqkit."
        f" {DO_WITHOUT_PLUGIN}"
    )


def _parameters_of(module: str, name: str) -> list[str]:
    """The parameters of a class, a function or a method of vLLM's."""
    found = attrgetter(name)(importlib.import_module(module))
    return list(inspect.signature(found).parameters)


def require_known_internals() -> None:
    """Stop if vLLM's internals differ from those that the plugin calls, and warn if only its version does."""
    try:
        for (module, name), expected in _ARGUMENTS.items():
            if _parameters_of(module, name) != expected.split():
                raise LoadError(mismatch(f"{name} takes other arguments"))
        # These import everything else that the plugin takes from vLLM.
        for module in ("linear", "experts"):
            importlib.import_module(f"gptqkit.serving.{module}")
    except (ImportError, AttributeError, TypeError) as error:
        raise LoadError(mismatch(str(error))) from None
    if installed_version().partition("+")[0] != TESTED:
        logging.getLogger("vllm.gptqkit").warning(
            "gptqkit: the plugin is tested with vLLM %s, not %s. gptqkit's `probe` command can check the answers.",
            TESTED,
            installed_version(),
        )
