"""Compare the vLLM profile with vLLM's own loader, over many architectures. __main__.py is the command."""
