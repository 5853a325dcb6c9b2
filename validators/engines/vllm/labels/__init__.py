"""How vLLM applies each kind of `quantization_config`, or label, to the layers that it builds."""
