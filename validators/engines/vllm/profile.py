"""vLLM: what changed in which release. docs/engines.md says which were run and which were read."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

from gptqkit.validators.engines.objections import Objection, check_first_release, refused
from gptqkit.validators.engines.profile import quoted
from gptqkit.validators.engines.rules import ENGINE_CANNOT_LOAD
from gptqkit.validators.engines.vllm.features import Features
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
        since = self.target.since
        return Features(
            dynamic_rules=since("0.7.3"),
            finds_dense_modules=since("0.11"),
            honours_v2=since("0.11.1"),
            rope_parameters=since("0.12"),
            skips_spare_biases=since("0.4.1"),
            compressed_tensors_zeros=since("0.8.5"),
            gptq_method=not since("0.22"),
            act_order=not since("0.30"),
            pads_tiles=since("0.24"),
            triton_experts=since("0.7.3"),
            marlin_capability=75 if since("0.14") else 80,
            fuses_latent_attention=since("0.10"),
            replicates_head_gates=since("0.22"),
            # These were looked up in 0.35 alone.
            hands_hybrid_kernel_zeros=since("0.35"),
            phimoe_on_transformers=since("0.35"),
            glm4_on_llama=since("0.35"),
            reorders_bloom_qkv=since("0.35"),
            drops_qwen3_output_bias=since("0.35"),
        )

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
