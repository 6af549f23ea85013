"""Deals rows to the data replicas and packs this replica's share into micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import paddle

from loraga.data.batches.packing import deal, pack, rising_then_falling
from loraga.data.batches.prefixes import NO_SHARING, Sharing
from loraga.data.batches.rows import Row
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch


@dataclass(frozen=True)
class Packer:
    layout: Layout
    sequence_parallel: bool = False
    sharing: Sharing = NO_SHARING

    def batches(self, rows: Sequence[Row], count: int) -> list[Batch]:
        """This replica's `count` micro-batches, when all replicas share `rows`."""
        return self.batches_by_part([(rows, count)])[0]

    def batches_by_part(self, parts: Sequence[tuple[Sequence[Row], int]]) -> list[list[Batch]]:
        """`batches` for each (rows, count). In a pipeline all have one length, so that they can run as one."""
        layout, staged = self.layout, self.layout.stages > 1
        groups: list[Sequence[Row]] = []
        for rows, count in parts:
            own = deal(rows, count * layout.replicas, self.sharing)[layout.replica :: layout.replicas]
            groups += rising_then_falling(own, self.sharing) if staged else own
        multiple = layout.tp_degree if self.sequence_parallel else 1
        packed = pack(groups, self.sharing, same_length=staged, multiple=multiple)
        batches = ({key: paddle.to_tensor(array) for key, array in batch.items()} for batch in packed)
        return [list(islice(batches, count)) for _, count in parts]
