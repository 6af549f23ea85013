"""`loraga check` tries a config's devices and layout before a long job."""
