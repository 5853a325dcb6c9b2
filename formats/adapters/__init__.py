"""PEFT adapters: their files, the modules that they act on, and the channels that they were made for."""
