"""Packs rows into micro-batches. The model imports this stage alone, and it imports no other."""
