"""What the commands share: planning a run, loading it, and measuring its init and its learning rate."""
