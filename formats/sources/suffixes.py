"""The endings by which a file's name shows that it holds weights."""

SAFETENSORS_SUFFIX = ".safetensors"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# Of any container, even one that gptqkit does not read.
WEIGHT_SUFFIXES = (SAFETENSORS_SUFFIX, ".gguf", ".onnx", ".h5", ".msgpack", *PICKLE_SUFFIXES)
