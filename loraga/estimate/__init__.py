"""Estimating the weight gradient of each target module."""
