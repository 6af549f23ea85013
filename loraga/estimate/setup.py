"""What the steps of the init work with: the model, its passes and its micro-batches."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import paddle
from paddlenlp.peft import LoRAModel

from loraga.data.batches.rows import Sample
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes


class Batcher(Protocol):
    """Makes a sample's micro-batches. The commands pack rows, and a user's script brings a collator."""

    is_padded: bool  # In padded batches, an expert's token count has to leave the padding out.

    def halves(self, sample: Sample, middle: int, *, separate: bool) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """This replica's micro-batches for the rows before `middle`, and for the rest.

        With `separate`, no rows share a prefix.
        """


@dataclass(frozen=True)
class Setup:
    model: LoRAModel
    passes: Passes
    batcher: Batcher
    product_dtype: str  # It is that of mixed precision, or else float32.
    loss_scale: float  # Float16 gradients underflow without one. It is lowered if they overflow.
    phases: "Phases"
    hide_progress: bool

    @property
    def layout(self) -> Layout:
        return self.passes.layout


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
