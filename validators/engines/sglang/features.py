"""The ways in which SGLang's releases differ.

0.4.10, 0.5.10, 0.5.23 and 1.0.1 were read. A fact is dated by the first of those that has it.
"""

from dataclasses import dataclass

from packaging.version import Version


@dataclass(frozen=True, kw_only=True)
class Features:
    """What one release does."""

    # Reading the checkpoint
    finds_dense_modules: bool  # GPTQ's, from the safetensors headers (gptq/gptq.py)
    matches_parts: bool  # it tries rules and lists on the parts of a fused layer too (utils.py, awq/awq.py)
    rope_parameters: bool  # llama.py
    compressed_tensors_zeros: bool  # compressed_tensors.py
    compressed_tensors_head: bool  # compressed_tensors.py
    skips_awq_experts: bool  # `modules_to_not_convert` may name a block of experts (awq/awq.py)

    # Kernels
    borrows_vllm: bool  # its GPTQ and AWQ methods need vLLM installed (quantization/__init__.py)
    exllama: bool  # for GPTQ that Marlin declines (gptq.py)
    triton_gptq: bool  # on ROCm (gptq_triton_kernels.py)

    # GPTQ experts (gptq_moe.py)
    bfloat16_experts: bool  # before, their scales were always float16
    missizes_expert_scales: bool  # it swaps the sizes of down_proj's scales on a rank with and without act-order

    # Latent attention (deepseek_weight_loader.py)
    joins_gptq_latents: bool  # before, it joined q_a_proj with kv_a_proj_with_mqa along their inputs
    unpacks_compressed_kv_b_proj: bool

    # The command
    ep_size_flag: bool  # `--ep-size` alone turns on expert parallelism (server_args.py)


def features_of(release: Version) -> Features:
    """What a release that was read does."""

    def since(first: str) -> bool:
        return release >= Version(first)

    return Features(
        finds_dense_modules=since("1.0.1"),
        matches_parts=since("1.0.1"),
        rope_parameters=since("0.5.10"),
        compressed_tensors_zeros=since("0.5.23"),
        compressed_tensors_head=since("0.5.23"),
        skips_awq_experts=since("0.5.23"),
        borrows_vllm=not since("0.5.10"),
        exllama=not since("0.5.23"),
        triton_gptq=since("1.0.1"),
        bfloat16_experts=since("1.0.1"),
        missizes_expert_scales=since("0.5.10") and not since("1.0.1"),
        joins_gptq_latents=since("1.0.1"),
        unpacks_compressed_kv_b_proj=since("1.0.1"),
        ep_size_flag=since("0.5.10"),
    )
