"""LoRA adapters: which layers get one, and how they are made, loaded, applied and merged."""
