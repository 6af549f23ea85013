"""Base models: finding, checking, converting, loading and running them."""
