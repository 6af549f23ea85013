"""Finds the data files, and reads each as records."""
