"""Process settings that Paddle needs to run at full speed on CPU. Set them before importing it."""

import ctypes
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_mkl_kernels() -> None:
    """Paddle's MKL takes a generic path on AMD processors, up to five times slower than they allow."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            words = set(file.read(8192).split())
    except OSError:
        return
    if "AuthenticAMD" not in words:
        return
    if {"avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl"} <= words:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "7")
    elif {"avx2", "fma"} <= words:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def share_cores(processes: int) -> None:
    """Paddle uses one thread unless told otherwise."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    except (OSError, ValueError):  # no container limit
        pass
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // processes)))


def reuse_freed_memory() -> None:
    """Paddle gets each CPU tensor from malloc. By default glibc hands large blocks back to the kernel,
    and faulting them in again costs more than most element-wise operations do."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the largest that glibc allows
        mallopt(_M_TRIM_THRESHOLD, -1)  # never, since each step needs as much as the one before
