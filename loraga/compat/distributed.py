"""What a launcher tells its ranks, and the switch for the CPU compatibility layer."""

import functools
import hmac
import os
from pathlib import Path

from loraga.compat.cpu import choose_mkl_kernels
from loraga.errors import InputError, LoRAGAError, errors_at
from loraga.storage import reading

LAUNCHER_VARIABLES = ("PADDLE_", "FLAGS_selected_")  # With these, a child process would take itself for a rank.
SERVED_STORE_VARIABLE = "LORAGA_STORE_IS_SERVED"  # It is set for ranks whose supervisor serves the job's store.
SECRET_VARIABLE = "LORAGA_SECRET_FILE"  # It names a file, because Paddle's launcher logs the environment.


def on_several_hosts() -> bool:
    return int(os.environ.get("PADDLE_NNODES", "1")) > 1


def shared_token(purpose: str) -> bytes | None:
    """32 bytes that every rank can work out and nobody else can, or None if the job has no secret."""
    name = os.environ.get(SECRET_VARIABLE)
    if not name:
        return None
    with errors_at(SECRET_VARIABLE), reading(Path(name)):
        secret = Path(name).read_bytes().strip()
    if not secret:
        raise InputError(f"{SECRET_VARIABLE}: {name} is empty")
    return hmac.digest(secret, purpose.encode(), "sha256")


@functools.cache
def setup_distributed() -> None:
    """Prepare this process for fleet. Call it before `TrainingArguments` is created.

    On CPU ranks it supplies what Paddle's Gloo backend lacks for pipeline and tensor parallelism. In one
    process, and on GPU under Paddle's launcher, it patches nothing. It also picks MKL's fast kernels on AMD
    processors, if Paddle is not imported yet.
    """
    choose_mkl_kernels()
    if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) < 2:
        return
    import paddle

    on_cpu = paddle.get_device() == "cpu" or os.environ.get("PADDLE_DISTRI_BACKEND") == "gloo"
    is_served = SERVED_STORE_VARIABLE in os.environ
    if not on_cpu and not is_served:
        return
    if paddle.distributed.is_initialized():
        raise LoRAGAError("call loraga.setup_distributed() before TrainingArguments or fleet.init()")

    from loraga.compat import stores

    stores.install(is_served=is_served)
    if on_cpu:
        from loraga.compat import fleet_cpu, gloo

        gloo.install()
        fleet_cpu.install()
