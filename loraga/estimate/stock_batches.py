"""The sample and its batches, from the data set and collator that a stock `Trainer` would take."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from loraga.data.encoder import Row
from loraga.data.examples import IGNORE
from loraga.data.sample import Sample, draw_order
from loraga.errors import InputError
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch


class StockBatches:
    def __init__(self, dataset: Any, collator: Callable[[list[Any]], Any], batch_size: int, layout: Layout) -> None:
        if dataset is None:
            raise InputError("LoRAGATrainer needs a train_dataset on every rank")
        self._dataset = dataset
        self._collator = collator
        self._batch_size = batch_size
        self._layout = layout
        self._items: list[Any] = []

    def sample(self, size: int, seed: int) -> Sample:
        """`size` rows with labels. An iterable data set gives its first ones."""
        sample = Sample([], [])
        seen = 0
        for index, item in self._candidates(seed):
            seen += 1
            if (row := _as_row(self._collate([item]))).size:
                sample.indices.append(index)
                sample.rows.append(row)
                self._items.append(item)
            if len(sample.rows) == size:
                break
        if not sample.rows:
            raise InputError(
                f"every label in train_dataset is masked with {IGNORE}" if seen else "train_dataset is empty"
            )
        return sample

    def _candidates(self, seed: int) -> Iterator[tuple[int, Any]]:
        if isinstance(self._dataset, paddle.io.IterableDataset) or not hasattr(self._dataset, "__len__"):
            return enumerate(self._dataset)
        return ((index, self._dataset[index]) for index in map(int, draw_order(len(self._dataset), seed)))

    def batches(self, part: slice) -> list[Batch]:
        """This replica's share of `part` of the sample."""
        items = self._items[part][self._layout.replica :: self._layout.replicas]
        size = self._batch_size
        return [self._full_batch(items[start : start + size]) for start in range(0, len(items), size)]

    def _full_batch(self, items: Sequence[Any]) -> Batch:
        """Pipelines overlap only batches of one shape, so a short one is filled with rows that have no label."""
        missing = self._batch_size - len(items) if self._layout.stages > 1 else 0
        batch = self._collate([*items, *[items[0]] * missing]) if missing else None
        if batch is None or len(batch["labels"]) != self._batch_size:  # the collator may join rows
            return self._collate(items)
        batch["labels"][len(items) :] = IGNORE
        return batch

    def _collate(self, items: Sequence[Any]) -> Batch:
        batch = self._collator(copy.deepcopy(list(items)))  # PaddleNLP's collators pad in place
        if not isinstance(batch, Mapping) or "input_ids" not in batch or "labels" not in batch:
            raise InputError("data_collator must return a dict with input_ids and (already shifted) labels")
        return {
            key: paddle.to_tensor(value) if isinstance(value, np.ndarray) else value for key, value in batch.items()
        }


def _as_row(batch: Batch) -> Row:
    ids, labels = (np.array(batch[key]).reshape(-1) for key in ("input_ids", "labels"))
    if ids.shape != labels.shape:
        raise InputError("data_collator must give one label for each token of input_ids")
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        real = np.array(mask).reshape(-1).astype(bool) | (labels != IGNORE)
        ids, labels = ids[real], labels[real]
    return Row.from_shifted(ids, labels)
