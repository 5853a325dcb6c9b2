"""What a conversion means for LoRA adapters: the record of moved channels, and the carrying of one adapter."""
