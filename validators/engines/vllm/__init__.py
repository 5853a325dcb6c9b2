"""vLLM: its generated table, its facts by version range, its dry load, and our plugin on top of it."""
