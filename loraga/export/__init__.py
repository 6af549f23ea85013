"""`loraga export`: adapters and models for other tools, in one process and with NumPy alone."""
