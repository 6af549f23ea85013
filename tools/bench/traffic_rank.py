"""A rank that runs several inits, and counts the loopback interface's bytes while modules are solved."""

import json
import sys
from pathlib import Path
from typing import Any

import psutil

from loraga import console, init
from loraga.estimate import gradients, spectra
from loraga.parallel.layout import Layout

solve, times = spectra._solve, gradients.ExactGradient.times
counts: list[list[int]] = []


def loopback_bytes() -> int:
    Layout.current().gather(None)
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def counted_solve(*args: Any) -> Any:
    before = loopback_bytes()
    result = solve(*args)
    counts[-1][0] += loopback_bytes() - before
    return result


def counted_times(*args: Any) -> Any:
    counts[-1][1] += 1
    return times(*args)


if __name__ == "__main__":
    spectra._solve = counted_solve  # type: ignore[assignment]
    gradients.ExactGradient.times = counted_times  # type: ignore[method-assign, assignment]
    for argv in json.loads(sys.argv[1]):
        counts.append([0, 0])
        if status := init.main(argv):
            sys.exit(status)
    if console.process_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(counts))
