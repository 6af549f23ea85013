"""Trainers that take over from a LoRA-GA init."""
