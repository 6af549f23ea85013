"""Finding, reading, converting and fingerprinting the files of a base model."""
