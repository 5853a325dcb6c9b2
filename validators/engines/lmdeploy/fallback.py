"""Which models lmdeploy gives to TurboMind. It falls back on its PyTorch engine for the rest, whatever was asked."""

from gptqkit.formats.config import ModelConfig
from gptqkit.formats.containers.json_file import as_int
from gptqkit.validators.engines.tables import Release
from gptqkit.validators.engines.target import Target

_HEAD_SIZES = (64, 128)
_CHECKED_FOR_HEAD_SIZE = ("LlamaForCausalLM", "Qwen2ForCausalLM")
_HEADS_OF_BAICHUAN_13B = 40  # which has ALiBi
_LAYERS_OF_GLM_4 = 40  # ChatGLM 2 and 3 have the same class


def runs_in_turbomind(config: ModelConfig, release: Release, target: Target) -> bool:
    """The answer of `is_supported`, in turbomind/supported_models.py."""
    reader = release.get("turbomind architectures", config.architecture or "")
    if reader is None:
        return False
    if reader in ("glm4", "glm4-moe-lite", "deepseek2") and config.states("vision_config"):
        return False
    if target.since("0.14"):
        return True
    if reader == "baichuan2":
        return config.heads != _HEADS_OF_BAICHUAN_13B
    if reader == "glm4":
        return config.stated_size("num_layers") == _LAYERS_OF_GLM_4
    decoder = config.part("llm_config") if config.states("llm_config") else config.text
    if config.architecture == "InternVLChatModel" or decoder.architecture in _CHECKED_FOR_HEAD_SIZE:
        return _head_size(decoder, target) in (None, *_HEAD_SIZES)
    return True


def _head_size(decoder: ModelConfig, target: Target) -> int | None:
    """Before 0.10, the check passes over `head_dim`."""
    stated = decoder.stated_size("head_dim")
    if stated and target.since("0.10"):
        return stated
    width = as_int(decoder.effective.get("hidden_size"))
    if width and decoder.heads:
        return width // decoder.heads
    return None
