"""What the commands share: planning a run, launching it and reporting how it ended."""
