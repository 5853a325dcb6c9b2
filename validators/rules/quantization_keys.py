"""Rules about quantization keys whose meaning is not known."""
