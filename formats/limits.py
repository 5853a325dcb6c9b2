"""Bounds on what a checkpoint may ask of us, each well above any real model."""

# Files
FILES = 500_000  # in one checkpoint
HEADER_BYTES = 100_000_000  # of a safetensors file; the safetensors library has the same limit
TENSORS = 1_000_000  # in one checkpoint
TENSOR_RANK = 16

# One JSON file or safetensors header
JSON_BYTES = 100_000_000
JSON_DEPTH = 64
JSON_CONTAINERS = 4_000_000  # objects and lists
JSON_VALUES = 8_000_000  # counted by their commas

# Sizes in a config
LAYERS = 2_000
EXPERTS = 16_384
DIMENSION = 1 << 24  # any other size

# Regular expressions in a config
PATTERN_LENGTH = 100_000
UNROLLED_PATTERN_LENGTH = 10_000_000  # with its counted repeats written out
PATTERN_SECONDS = 2.0
