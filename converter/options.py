"""The choices and defaults of `convert`, which the command line shows without importing the converter."""

DEFAULT_SHARD_SIZE = "4GB"

# The ways to serve act-order that an engine refuses, each with what it costs.
ACT_ORDER_COSTS = {
    "plugin": "exact; served by vLLM with gptqkit installed",
    "dense": "equal after one rounding",
    "requantize": "lossy, to in-order 8 bits",
}
ACT_ORDER_MODES = tuple(ACT_ORDER_COSTS)
