"""The vLLM plugin. vLLM calls `register` in each of its processes, whatever model it is about to load."""

import logging


def register() -> None:
    """Add the `gptqkit` quantization method. It never raises: a model that does not need it must still start."""
    try:
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config

        from gptqkit.serving.config import METHOD, GptqkitConfig

        if METHOD not in QUANTIZATION_METHODS:
            register_quantization_config(METHOD)(GptqkitConfig)
    except Exception as error:
        from gptqkit.serving.compatibility import mismatch

        logging.getLogger("vllm.gptqkit").warning("%s Other checkpoints are not affected.", mismatch(repr(error)))
