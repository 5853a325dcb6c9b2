"""Bounds on what a checkpoint may ask of us, each well above any real model."""

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
JSON_BYTES = 100_000_000
JSON_DEPTH = 64
JSON_CONTAINERS = 4_000_000
TENSORS = 1_000_000
TENSOR_RANK = 16
LAYERS = 2_000
EXPERTS = 16_384
DIMENSION = 1 << 24
FILES = 500_000
PATTERN_LENGTH = 100_000
PATTERN_SECONDS = 2.0
