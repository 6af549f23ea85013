"""Time and memory for each phase of the init."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import paddle


class Phases(dict[str, dict[str, float]]):
    """For each phase, its seconds and this process's peak memory up to its end."""

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name] = {"seconds": round(time.perf_counter() - start, 2), "peak_bytes": peak_memory()}


def peak_memory() -> int:
    """On an accelerator it is that of the device, and otherwise that of the process."""
    if (device := paddle.get_device()) != "cpu":
        return paddle.base.core.device_memory_stat_peak_value("Allocated", int(device.partition(":")[2]))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
