"""The switch for the CPU compatibility layer."""

import functools
import os

from loraga.compat.cpu import choose_mkl_kernels
from loraga.errors import LoRAGAError

LAUNCHER_VARIABLES = ("PADDLE_", "FLAGS_selected_")  # With these, a child process would take itself for a rank.
SERVED_STORE_VARIABLE = "LORAGA_STORE_IS_SERVED"  # It is set for ranks whose supervisor serves the job's store.


def on_several_hosts() -> bool:
    return int(os.environ.get("PADDLE_NNODES", "1")) > 1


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
