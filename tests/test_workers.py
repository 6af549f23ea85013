"""Work on several cores gives what `map` gives."""

import os
import signal
import sys

import pytest

from loraga import InputError, LoRAGAError, workers
from tests.support.commands import finish, spawn

pytestmark = pytest.mark.usefixtures("eager_workers")

KILLED = """
import os, time
from loraga import workers
workers.usable_cores, workers._SECONDS_ALONE = lambda: 2, 0
for worker in workers.map_on_cores(lambda item: os.getpid(), ((item, 2**20) for item in range(99))):
    if worker != os.getpid():
        print(worker, flush=True)
        os.kill(os.getpid(), 9)
"""


def sized(items):
    return ((item, 300) for item in items)


def test_results_come_in_order_from_other_processes():
    items = [*range(50), lambda: "This can't be pickled.", *range(50)]
    results, processes = zip(*workers.map_on_cores(lambda item: (item, os.getpid()), sized(items)), strict=True)
    assert list(results) == items and set(processes) - {os.getpid()}


@pytest.mark.parametrize(("bad_item", "message", "count"), [(18, "item 18", 18), (None, "reading", 20)])
def test_the_first_error_is_raised_after_the_results_before_it(bad_item, message, count):
    def read():
        yield from range(20)
        raise InputError("reading")

    def work(item):
        if bad_item and item >= bad_item:
            raise InputError(f"item {item}")
        return item

    results = []
    with pytest.raises(InputError, match=message):
        results.extend(workers.map_on_cores(work, sized(read())))
    assert results == list(range(count))


def test_a_killed_worker_is_an_error():
    parent = os.getpid()
    with pytest.raises(LoRAGAError, match="was killed"):
        list(workers.map_on_cores(lambda _: os.getpid() == parent or signal.raise_signal(9), sized(range(20))))


def test_workers_end_with_a_killed_parent():
    status, worker = finish(
        spawn([sys.executable, "-c", KILLED], fresh=True), timeout=20
    )  # It waits for all who can still print.
    assert status != 0 and worker.strip().isdigit()
