"""A run -> one standalone model: merged, FP8 or GGUF."""
