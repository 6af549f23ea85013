"""The parts of `tools.compare_inits`, and the results that docs/comparison.md reports."""
