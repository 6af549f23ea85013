"""Decides which kind of device a run uses, and finds out what that device can do."""

import os
from importlib import import_module, metadata
from pathlib import Path

import psutil

from loraga.compat.imports import muted
from loraga.config.schema import RunConfig
from loraga.errors import InputError
from loraga.launch.degrees import Degrees, launched_processes

_UNREPORTED_MEMORY = 8 << 30  # A plugin need not tell its device's memory. It is then taken to be small.


def choose_device(config: RunConfig) -> str:
    """`cpu`, `gpu` or the name of a custom device. Paddle, which takes seconds, is imported only if needed."""
    if config.device == "cpu":
        if _is_installed("paddlepaddle-gpu"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if launched_processes():  # The launcher has chosen the backend of whatever accelerator it saw.
            os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
        return "cpu"
    device = config.device or "gpu"
    count = count_gpus() if device == "gpu" else _count_custom(device)
    if config.device == "gpu" and not count:
        raise InputError("device is gpu, but Paddle sees none. Install the gpu extra, or remove the device key.")
    needed = Degrees.from_config(config).processes
    if launched_processes() is None and 0 < count < needed:
        raise InputError(
            f"the parallel degrees need {needed} {device} devices and this host has {count}. See docs/distributed.md."
        )
    return device if count else choose_device(config.model_copy(update={"device": "cpu"}))


def with_device_defaults(config: RunConfig, device: str) -> RunConfig:
    """An unset `bf16` is off on an accelerator that lacks it."""
    if config.bf16 is None and device != "cpu" and not _has_bfloat16(device):
        return config.with_keys(bf16=False)
    return config


def _has_bfloat16(device: str) -> bool:
    """Whether Paddle's mixed precision runs in bfloat16 on this accelerator."""
    import paddle

    if device == "gpu":
        return paddle.device.cuda.get_device_capability(0)[0] >= 8
    paddle.set_device(device)
    return import_module("paddle.amp.auto_cast")._is_custom_device_bfloat16_supported()


def process_memory(device: str, processes: int) -> int:
    """The bytes that each of a job's `processes` has. It is not what is free now, so every rank finds the same."""
    if device == "cpu":
        limit = Path("/sys/fs/cgroup/memory.max")
        allowed = limit.read_text().strip() if limit.exists() else "max"
        total = psutil.virtual_memory().total
        on_this_host = int(os.environ.get("PADDLE_LOCAL_SIZE", processes))
        return (total if allowed == "max" else min(total, int(allowed))) // on_this_host
    import paddle

    if device == "gpu":
        return paddle.device.cuda.get_device_properties(0).total_memory
    return paddle.base.core.get_device_properties(device, 0).total_memory or _UNREPORTED_MEMORY


def count_gpus() -> int:
    if not _is_installed("paddlepaddle-gpu"):
        return 0
    import paddle

    return paddle.device.cuda.device_count()


def _count_custom(device: str) -> int:
    with muted(True):
        import paddle

    kinds = [name.partition(":")[0] for name in paddle.device.get_available_custom_device() or []]
    if device not in kinds:
        raise InputError(
            f"device is {device}, but Paddle has loaded no such device. Install its plugin, or choose from: "
            f"{', '.join(['cpu', 'gpu', *dict.fromkeys(kinds)])}."
        )
    return kinds.count(device)


def _is_installed(distribution: str) -> bool:
    try:
        return bool(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return False
