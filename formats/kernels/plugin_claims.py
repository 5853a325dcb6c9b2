"""Which checkpoints our vLLM plugin claims, by their `quantization_config` as written.

vLLM asks the plugin about every quantized model, so this module imports nothing.
"""

from typing import Any


def is_prepacked(settings: dict[str, Any]) -> bool:
    """Whether it is in one of our kernel layouts, which only the plugin reads."""
    return _method(settings) == "gptqkit"


def is_original_marlin(settings: dict[str, Any]) -> bool:
    """Whether it holds Marlin's `B` and `s`. The plugin claims those where vLLM has dropped them."""
    if _method(settings) != "gptq":
        return _method(settings) == "marlin"
    stated_format = settings.get("checkpoint_format") or settings.get("format")
    return stated_format == "marlin" or bool(settings.get("is_marlin_format"))


def declares_act_order(settings: dict[str, Any]) -> bool:
    """Whether it is GPTQ with `desc_act` for any module. The plugin claims that where vLLM has dropped it."""
    if _method(settings) != "gptq":
        return False
    schemes = [settings]
    dynamic = settings.get("dynamic")
    if isinstance(dynamic, dict):
        for pattern, overrides in dynamic.items():
            if isinstance(overrides, dict) and not pattern.startswith("-:"):
                schemes.append(settings | overrides)
    # With one group, the order of the rows means nothing.
    return any(scheme.get("desc_act") and scheme.get("group_size") != -1 for scheme in schemes)


def _method(settings: dict[str, Any]) -> str:
    return str(settings.get("quant_method")).lower()
