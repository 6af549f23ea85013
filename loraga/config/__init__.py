"""Settings: the flat config of the commands, and `LoRAGAConfig` for scripts."""
