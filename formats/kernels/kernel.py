"""The kernels that engines run, by name."""

from enum import Enum


class Kernel(str, Enum):
    """A kernel. Its value is the name that reports print."""

    MACHETE = "Machete"
    MARLIN = "Marlin"
    ALLSPARK = "AllSpark"
    CONCH = "Conch"
    HUMMING = "Humming"
    EXLLAMA = "Exllama"
    TRITON_W4A16 = "TritonW4A16"
    RDNA3 = "RDNA3W4A16"
    RDNA_HYBRID = "RDNAHybridW4A16"
    AWQ = "AWQ"
    MARLIN_MOE = "Marlin MoE"
    TRITON_MOE = "Triton MoE"
    HUMMING_MOE = "Humming MoE"
    TRITON_GPTQ = "Triton"  # SGLang's
    TURBOMIND = "TurboMind"
    # transformers hands its layers to a library, which chooses for itself.
    GPTQMODEL = "GPTQModel"
    COMPRESSED_TENSORS = "compressed-tensors"
