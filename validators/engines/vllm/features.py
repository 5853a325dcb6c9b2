"""The ways in which vLLM's releases, and the engines that descend from it, differ."""

from dataclasses import dataclass

from gptqkit.validators.engines.target import Target


@dataclass(frozen=True, kw_only=True)
class Features:
    """What one release does. No field has a default, so no engine takes on another's fact unawares."""

    # Reading the checkpoint
    dynamic_rules: bool  # it reads `dynamic`
    honours_v2: bool  # it reads `checkpoint_format`
    rope_parameters: bool
    skips_spare_biases: bool  # biases that the architecture lacks
    compressed_tensors_zeros: bool  # it takes asymmetric compressed-tensors checkpoints

    # Kernels
    gptq_method: bool  # the separate `gptq` method, which takes whatever Marlin will not
    act_order: bool
    pads_tiles: bool  # it pads a layer to Marlin's tiles
    triton_experts: bool
    marlin_capability: int  # the oldest GPU on which it runs Marlin
    hands_hybrid_kernel_zeros: bool  # even a symmetric model's `qzeros`

    # Families
    fuses_latent_attention: bool  # q_a_proj with kv_a_proj_with_mqa
    replicates_head_gates: bool  # on CUDA, each rank has all of Qwen3.5's in_proj_b and in_proj_a, for Marlin's sake
    phimoe_on_transformers: bool  # whose names for the MLP are those that GPTQModel saves
    glm4_on_llama: bool  # whose loader takes gate_proj and up_proj


def features_of(target: Target) -> Features:
    """What the target's release of vLLM does."""
    since = target.since
    return Features(
        dynamic_rules=since("0.7.3"),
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
        hands_hybrid_kernel_zeros=since("0.26"),
        phimoe_on_transformers=since("0.24"),  # the first release that requires transformers 5
        glm4_on_llama=since("0.8.4"),
    )
