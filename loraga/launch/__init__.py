"""Starts the processes of a job, watches them, and reports how the job ended."""
