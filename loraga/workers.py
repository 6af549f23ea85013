"""Spreads work that Python does item by item over the cores, and keeps the order of results and of errors."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from loraga import console
from loraga.errors import LoRAGAError

Item = TypeVar("Item")
Result = TypeVar("Result")

_SECONDS_ALONE = 0.2  # Work that takes less processor time than this isn't worth further processes.
_MOST_WORKERS = 16  # The process that hands out the items can't keep more of them busy.
_CHUNK_BYTES = 2**18

_work: Callable[[Any], Any]  # Only a worker has it.


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Without a container's limit, the file is missing or says "max".
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    return max(cores, 1)


def map_on_cores(work: Callable[[Item], Result], sized_items: Iterable[tuple[Item, int]]) -> Iterator[Result]:
    """Like `map`, for `work` without side effects. Each item comes with its rough size in bytes.

    The workers are forks, so they start at once and inherit `work` with all that it has loaded.
    """
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    count = min(usable_cores(), _MOST_WORKERS) if can_fork else 1
    remaining = iter(sized_items)
    for item, _ in islice(remaining, 1):  # The first item's time doesn't count, since it may load a tokenizer.
        yield work(item)
    deadline = time.thread_time() + _SECONDS_ALONE
    for item, _ in remaining:
        yield work(item)
        if count > 1 and time.thread_time() >= deadline:
            yield from _map_in_workers(work, remaining, count)
            return


def _map_in_workers(work: Callable[[Any], Any], sized_items: Iterator[tuple[Any, int]], count: int) -> Iterator[Any]:
    try:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (work,))
    except (OSError, NotImplementedError) as error:  # Some containers have no /dev/shm for the pool's locks.
        console.warn(f"the data is prepared on one core, as no further process can be started ({error}).")
        yield from (work(item) for item, _ in sized_items)
        return
    pending: deque[tuple[list[Any], Future]] = deque()
    failures: list[Exception] = []

    def chunks() -> Iterator[list[Any]]:
        chunk, chunk_bytes = [], 0
        try:
            for item, size in sized_items:
                chunk.append(item)
                chunk_bytes += size
                if chunk_bytes >= _CHUNK_BYTES:
                    yield chunk
                    chunk, chunk_bytes = [], 0
        except Exception as error:  # It has to wait, since an earlier item may fail too.
            failures.append(error)
        if chunk:
            yield chunk

    def oldest_results() -> Iterable[Any]:
        chunk, future = pending.popleft()
        if isinstance(future.exception(), BrokenExecutor | None):
            return future.result()
        return map(work, chunk)  # Done again here, it gives the results before the error, and then the error itself.

    try:
        for chunk in chunks():
            pending.append((chunk, pool.submit(_work_on, chunk)))
            if len(pending) > 3 * count:
                yield from oldest_results()
        while pending:
            yield from oldest_results()
    except BrokenExecutor as error:
        raise LoRAGAError("a process that was preparing the data was killed, perhaps for lack of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        raise failures[0]


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # A collection would otherwise write to each inherited object, and so copy the parent's memory.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C too, and ends the workers.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker of a killed process would otherwise wait forever, and hold the locks that it inherited."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work_on(chunk: list[Any]) -> list[Any]:
    return list(map(_work, chunk))
