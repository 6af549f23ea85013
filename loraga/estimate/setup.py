"""What the steps of the init work with: the model, its passes and its micro-batches."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import paddle
from paddlenlp.peft import LoRAModel

from loraga.adapter.model import AdaptedModel
from loraga.data.batches.prefixes import NO_SHARING
from loraga.data.batches.rows import Sample
from loraga.estimate.sizes import batch_tokens
from loraga.objective import Objective
from loraga.parallel.batches import MicroBatch, Packer
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.spec.names import has_routed_expert


class Batcher(Protocol):
    """Makes a sample's micro-batches. The commands pack rows, and a user's script brings a collator."""

    is_padded: bool  # In padded batches, an expert's token count has to leave the padding out.

    def halves(self, sample: Sample, middle: int, *, separate: bool) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """This replica's micro-batches for the rows before `middle`, and for the rest.

        With `separate`, no rows share a prefix.
        """


class PackedBatches:
    """Packs a sample for our decoder, into micro-batches of about `tokens` each."""

    is_padded = False

    def __init__(self, model: AdaptedModel) -> None:
        self._builder = model.model.builder
        self.tokens = batch_tokens(paddle.get_device(), model.run_config.max_length)
        # The init records how many tokens each expert saw, so those must all be computed, and one by one.
        self._counts_tokens = has_routed_expert(model.targets)

    def halves(self, sample: Sample, middle: int, *, separate: bool) -> tuple[list[MicroBatch], list[MicroBatch]]:
        builder = self._builder
        sharing = NO_SHARING if separate or self._counts_tokens else builder.sharing
        halves, budget = (slice(middle), slice(middle, None)), self.tokens * builder.layout.replicas
        counts = [-(-sharing.size(sample.rows[half]) // budget) for half in halves]
        packer = Packer(builder.layout, builder.token_shards, sharing)
        batches = packer.batches_by_part(sample.rows, list(zip(halves, counts, strict=True)))
        if self._counts_tokens:
            for batch in batches:
                del batch.inputs["label_rows"]  # Without it, the last layer computes the unlabelled tokens too.
        return batches[: counts[0]], batches[counts[0] :]


class OtherText(NamedTuple):
    """Text that is not the task's, whose inputs the whitening is to avoid too."""

    weight: float  # A token of the task has the weight 1, if both have equally many.
    objective: Callable[[], Objective]  # Call it on every rank, and only if it is needed.


@dataclass(frozen=True)
class Setup:
    model: LoRAModel
    passes: Passes
    batcher: Batcher
    product_dtype: str  # It is that of mixed precision, or else float32.
    loss_scale: float  # Float16 gradients underflow without one. It is lowered if they overflow.
    phases: "Phases"
    hide_progress: bool
    other_text: OtherText | None = None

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
