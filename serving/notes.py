"""Tell the user, once each, of extra work at load."""

from vllm.logger import init_logger

logger = init_logger("vllm.gptqkit")


def log_unpacking(reason: str) -> None:
    logger.info_once(f"gptqkit: unpacking layers to plain GPTQ at load, for vLLM to choose a kernel: {reason}.")


def log_widening(before: int, after: int) -> None:
    logger.info_once(f"gptqkit: widening {before}-bit layers exactly to {after} bits at load, to suit the kernel.")
