"""Sampling from a plain model that knows nothing of LoRA."""
