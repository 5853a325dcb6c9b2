"""The side of a dry load that runs in the engine's Python, which need not have gptqkit."""
