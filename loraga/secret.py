"""The secret by which a job's ranks recognize each other, if their launcher was given one."""

import hmac
import os
from pathlib import Path

from loraga.errors import InputError

SECRET_VARIABLE = "LORAGA_SECRET_FILE"  # It names a file, because Paddle's launcher logs the environment.


def shared_token(purpose: str) -> bytes | None:
    """32 bytes that every rank can work out and nobody else can, or None if the job has no secret."""
    if not (name := os.environ.get(SECRET_VARIABLE)):
        return None
    try:
        secret = Path(name).read_bytes().strip()
    except OSError as error:
        raise InputError(f"{SECRET_VARIABLE}: could not read {name}: {error.strerror}") from error
    if not secret:
        raise InputError(f"{SECRET_VARIABLE}: {name} is empty")
    return hmac.digest(secret, purpose.encode(), "sha256")
