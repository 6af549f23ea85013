"""Which process holds what, and how the processes work together."""
