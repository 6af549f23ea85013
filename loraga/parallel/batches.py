"""The micro-batch, and the packer that deals rows to the data replicas and makes this replica's micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import paddle

from loraga.data.batches.packing import NO_ROW, PADDING, deal, pack, rising_then_falling
from loraga.data.batches.prefixes import NO_SHARING, Sharing
from loraga.data.batches.rows import IGNORE, Row
from loraga.parallel.layout import Layout


def _no_labels() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes.

    A packed micro-batch holds some of the rows of a global batch, and knows which. So an objective can keep a value
    for each of its rows or labels in one array, wherever packing has put them. Its arrays stay on the host, where the
    decoder plans its pass from them. A script's collator gives tensors.
    """

    inputs: dict[str, Any]  # These are the model's keyword arguments.
    labels: np.ndarray | paddle.Tensor  # It is None where a script's collator gives none.
    # For each label in order, these give its row in the global batch, and its place among that batch's labels.
    # A pair counts as two rows here.
    row_numbers: np.ndarray = field(default_factory=_no_labels)
    label_places: np.ndarray = field(default_factory=_no_labels)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.labels, np.ndarray)

    def take(self, per_label: np.ndarray) -> paddle.Tensor:
        """This micro-batch's part of the global batch's values. Without labels it is one zero, as the scores are."""
        return paddle.to_tensor(per_label[self.label_places] if len(self.label_places) else [0.0], "float32")

    def as_filler(self) -> "MicroBatch":
        """A micro-batch of the same shape without labels. If it is packed it is all padding, which costs nothing."""
        if not self.is_packed:
            return MicroBatch(self.inputs, paddle.full_like(self.labels, IGNORE))
        fills = {"input_ids": 0, "position_ids": PADDING, "label_rows": NO_ROW}
        inputs = {key: np.full_like(array, fills[key]) for key, array in self.inputs.items()}
        return MicroBatch(inputs, np.full_like(self.labels, IGNORE))

    def as_keywords(self) -> dict[str, Any]:
        """The batch as a collator gives it."""
        return dict(self.inputs) if self.labels is None else {**self.inputs, "labels": self.labels}


@dataclass(frozen=True)
class Packer:
    layout: Layout
    token_shards: int = 1  # A pass's tokens must be a multiple of this.
    sharing: Sharing = NO_SHARING

    def batches(self, rows: Sequence[Row], count: int) -> list[MicroBatch]:
        """This replica's `count` micro-batches, when all replicas share `rows`."""
        return self.batches_by_part(rows, [(slice(None), count)])

    def batches_by_part(self, rows: Sequence[Row], parts: Sequence[tuple[slice, int]]) -> list[MicroBatch]:
        """`count` micro-batches for each (part, count) in turn. In a pipeline all get one length, to run as one."""
        layout, is_pipeline = self.layout, self.layout.stages > 1
        rows = [row.twin() for row in rows]  # A row that is given twice becomes two objects, each with its number.
        groups: list[Sequence[Row]] = []
        for part, count in parts:
            own = deal(rows[part], count * layout.replicas, self.sharing)[layout.replica :: layout.replicas]
            groups += rising_then_falling(own, self.sharing) if is_pipeline else own
        packed = pack(groups, self.sharing, same_length=is_pipeline, multiple=self.token_shards)

        sequences = [sequence for row in rows for sequence in row.parts]
        number_of = {id(row): number for number, row in enumerate(sequences)}
        counts = np.array([row.label_count for row in sequences], np.int64)
        ends = np.cumsum(counts)
        batches = []
        for group, arrays in zip(groups, packed, strict=True):
            labels = arrays.pop("labels")
            batch = MicroBatch(arrays, labels)
            if numbers := [number_of[id(row)] for row, _ in self.sharing.arrange(group)]:
                places = np.concatenate([np.arange(ends[n] - counts[n], ends[n]) for n in numbers])
                batch = replace(batch, row_numbers=np.repeat(numbers, counts[numbers]), label_places=places)
            batches.append(batch)
        return batches
