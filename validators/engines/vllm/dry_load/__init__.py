"""Ask an installed vLLM to build a model on the meta device and to load its headers."""
