"""The benchmarks' way to measure a command."""

import sys

import pytest

from tools.bench.common import measure


def test_peak_memory_is_that_of_the_command_alone():
    held = b"x" * 300_000_000
    small = measure([sys.executable, "-c", "pass"], threads=1)
    large = measure([sys.executable, "-c", "b'x' * 150_000_000"], threads=1)
    assert small.peak_bytes < 100e6
    assert 150e6 < large.peak_bytes < len(held)


def test_a_failed_command_ends_the_benchmark_with_its_output():
    with pytest.raises(SystemExit, match=r"no such model\n.*status 3"):
        measure([sys.executable, "-c", "print('no such model'); exit(3)"], threads=1)
