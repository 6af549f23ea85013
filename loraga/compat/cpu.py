"""Process settings that Paddle needs to run at full speed on CPU. Set them before importing it."""

import ctypes
import mmap
import os
import platform
from functools import cache
from pathlib import Path

from loraga.workers import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_HUGE_HEAP_BYTES = 2 << 30  # This is address space. Only what is used of it takes memory.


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
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))


@cache
def reuse_freed_memory() -> None:
    """Paddle gets each CPU tensor from malloc. By default glibc hands large blocks back to the kernel,
    and faulting them in again costs more than most element-wise operations do."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # This is the largest that glibc allows.
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # This means never, since each step needs as much as the one before.

    # Grow the heap ahead of its use, and mark the new part for huge pages. They save a few percent of a step.
    libc.valloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(_HUGE_HEAP_BYTES)
    libc.mallopt(_M_MMAP_MAX, 0)  # The block must come from the heap itself.
    block = ctypes.c_void_p(libc.valloc(size))
    libc.mallopt(_M_MMAP_MAX, 65536)  # This is glibc's default.
    if block:
        libc.madvise(block, size, mmap.MADV_HUGEPAGE)
        libc.free(block)
