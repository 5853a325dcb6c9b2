"""vLLM: what changed in which release. docs/engines.md says which were run and which were read."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from gptqkit.validators.engines.objections import Objection, check_first_release, refused
from gptqkit.validators.engines.profile import quoted
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.vllm.features import Features, features_of
from gptqkit.validators.engines.vllm.loader import VllmLoader

PLUGIN_ENGINE = "vllm+gptqkit"
_FIRST_RELEASE = {
    "deepseek_v3": "0.6.6",
    "gemma3": "0.8",
    "gemma3_text": "0.8",
    "qwen3": "0.8.4",
    "qwen3_moe": "0.8.4",
}


class Vllm(VllmLoader):
    """vLLM as released, without our plugin."""

    name = "vllm"
    package = "vllm"
    with_plugin: ClassVar[str | None] = PLUGIN_ENGINE

    @cached_property
    def features(self) -> Features:
        return features_of(self.target)

    def cannot_open_original_marlin(self) -> Objection | None:
        if self.target.since("0.10.2"):
            return refused(ENGINE_CANNOT_LOAD, "it dropped Marlin's `B` and `s` checkpoints in 0.10.2", "PR 23204")
        return None

    def check_model_type(self) -> Iterator[Objection]:
        model_type = self.model.model_type
        if model_type in _FIRST_RELEASE:
            yield from check_first_release(self.target, model_type, _FIRST_RELEASE[model_type], "registry")

    def command(self, path: str) -> str:
        return f"vllm serve {quoted(path)}{self.tp_flag('--tensor-parallel-size')}{self.dtype_flag()}"
