"""Inits and adapters, on disk and on a live model."""
