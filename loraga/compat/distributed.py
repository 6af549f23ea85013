"""The switch for the CPU compatibility layer."""

import functools
import os

from loraga.compat.cpu import choose_mkl_kernels
from loraga.errors import LoRAGAError

LAUNCHER_VARIABLES = ("PADDLE_", "FLAGS_selected_")  # With these, a child process would take itself for a rank.


def on_several_hosts() -> bool:
    return int(os.environ.get("PADDLE_NNODES", "1")) > 1


@functools.cache
def setup_distributed() -> None:
    """Prepare this process for fleet. Call it before `TrainingArguments` is created.

    On CPU ranks it supplies what Paddle's Gloo backend lacks for pipeline and tensor parallelism. On GPU
    and in one process it patches nothing. It also picks MKL's fast kernels on AMD processors, if Paddle
    is not imported yet.
    """
    choose_mkl_kernels()
    if int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) < 2:
        return
    import paddle

    if paddle.get_device() != "cpu" and os.environ.get("PADDLE_DISTRI_BACKEND") != "gloo":
        return
    if paddle.distributed.is_initialized():
        raise LoRAGAError("call loraga.setup_distributed() before TrainingArguments or fleet.init()")

    from loraga.compat import fleet_cpu, gloo

    gloo.install()
    fleet_cpu.install()
