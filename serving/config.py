"""The quantization method that vLLM sees. Every start imports this, so the rest waits until a checkpoint needs it."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from gptqkit.serving.compatibility import DO_WITHOUT_PLUGIN, LoadError, require_known_internals

if TYPE_CHECKING:
    from gptqkit.serving.checkpoint import Checkpoint

METHOD = "gptqkit"
_OUR_FLAGS = (None, METHOD, "gptq", "gptq_marlin", "auto_gptq", "marlin")  # values of --quantization


def needs_plugin(settings: dict[str, Any]) -> bool:
    """Whether this `quantization_config` is one that the plugin serves and the installed vLLM does not."""
    from gptqkit.formats.kernels import plugin_claims

    if plugin_claims.is_prepacked(settings):
        return True
    if plugin_claims.is_original_marlin(settings):
        return "marlin" not in quantization.QUANTIZATION_METHODS  # up to 0.10.1 it read `B` and `s` itself
    return plugin_claims.declares_act_order(settings) and _stock_gptq_refuses(settings)


def _stock_gptq_refuses(settings: dict[str, Any]) -> bool:
    try:
        quantization.get_quantization_config("gptq").from_config(settings)
    except ValueError:
        return True
    return False


class GptqkitConfig(QuantizationConfig):  # type: ignore[misc]
    """The `gptqkit` method. vLLM calls each of these by name."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        super().__init__()
        self.checkpoint = checkpoint

    @classmethod
    def get_name(cls) -> str:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[Any]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 60  # that of the exllama kernel

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quantize_config.json"]

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, *_: Any, **__: Any) -> str | None:
        """Claim a checkpoint that needs the plugin, unless the user asked for an unrelated method."""
        try:
            return METHOD if user_quant in _OUR_FLAGS and needs_plugin(hf_quant_cfg) else None
        except Exception:  # vLLM asks about every quantized model; what we cannot read is for it to judge
            return None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GptqkitConfig":
        """Begin on a claimed checkpoint, if this vLLM can serve it."""
        require_known_internals()
        from vllm import envs

        from gptqkit.serving.checkpoint import Checkpoint

        if envs.VLLM_BATCH_INVARIANT:
            raise LoadError(
                "gptqkit: the plugin's kernels are not batch-invariant. Unset VLLM_BATCH_INVARIANT."
                f" {DO_WITHOUT_PLUGIN}"
            )
        return cls(Checkpoint(config))

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Tell the checkpoint where it is, and what its headers and its second config say."""
        from vllm.transformers_utils.config import get_safetensors_params_metadata
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        names = ()
        second_copy = None
        if not self.checkpoint.has_table:
            names = get_safetensors_params_metadata(model_name, revision=revision)
            second_copy = get_hf_file_to_dict(*self.get_config_filenames(), model_name, revision)
        settings = second_copy if isinstance(second_copy, dict) else {}
        model_type = getattr(hf_config, "model_type", "")
        tower_type = getattr(getattr(hf_config, "vision_config", None), "model_type", "")
        self.checkpoint.locate(model_name, model_type, names, settings, tower_type)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Follow the model's own renaming of its tensors."""
        self.checkpoint.rename(hf_to_vllm_mapper.map_name)

    def get_checkpoint_weight_mapper(self) -> Any:
        """Undo GPTQModel's renaming, and drop the scratch buffer of old Marlin writers. Unlike vLLM's, keep g_idx."""
        from vllm.model_executor.models.utils import WeightsMapper

        def with_standard_names(weights: Any) -> Any:
            return ((self.checkpoint.standard_name(name), values) for name, values in weights)

        return WeightsMapper(weights_transforms=[with_standard_names], orig_to_new_suffix={".workspace": None})

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """The method that loads and runs one layer."""
        from gptqkit.serving import experts, linear

        if isinstance(layer, experts.LAYERS):
            return experts.method_for(self.checkpoint, layer, prefix)
        return linear.method_for(self.checkpoint, layer, prefix, self.packed_modules_mapping)
