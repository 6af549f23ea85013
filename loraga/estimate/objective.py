"""What the init takes the gradient of. SFT, a policy gradient and a user's collator each supply one."""

from collections.abc import Sequence
from typing import Protocol

import paddle

from loraga.data.batches.rows import Sample
from loraga.parallel.passes import Batch


class Objective(Protocol):
    """The loss is the sum of `summed_loss` over all replicas' batches, divided by the sample's label count."""

    is_padded: bool  # The batches are padded, not packed, so an expert's token count has to leave padding out.

    def sample(self, planned: Sample) -> Sample:
        """The rows to estimate on, given those that were drawn from the data. Every rank gets the same."""

    def batches(self, sample: Sample, parts: Sequence[slice], *, separate: bool = False) -> list[list[Batch]]:
        """This replica's micro-batches for each part of the sample. With `separate`, no rows share a prefix."""

    def forward(self, batch: Batch) -> paddle.Tensor:
        """The model's output. In a pipeline, fleet's schedule runs the stages instead."""

    def summed_loss(self, output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        """The loss summed over a micro-batch's labels. It is called on the last stage."""
