"""The sample and its batches, from the data set and collator that a stock `Trainer` would take."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import paddle

from loraga.data.batches.rows import IGNORE, Row, Sample, draw_order
from loraga.errors import InputError
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout

Batch = dict[str, Any]  # A collator gives the model's keyword arguments, and "labels".
Item = Any  # One entry of the user's data set, which only their collator understands.


def label_count(batch: Batch) -> int:
    """How many labels a batch's mean loss is taken over. Without `labels`, each row counts as one."""
    if isinstance(batch.get("labels"), paddle.Tensor):
        return int((batch["labels"].astype("float32") != IGNORE).sum())
    return next(len(value) for value in batch.values() if isinstance(value, paddle.Tensor) and value.ndim)


@dataclass(frozen=True)
class _ItemSample(Sample):
    """A sample whose labels don't belong to tokens, such as classes. Its rows hold just the tokens."""

    labels: int
    digests: list[bytes]  # Each covers all tensors of one collated item.

    @property
    def label_count(self) -> int:
        return self.labels

    def record(self) -> dict[str, Any]:
        return super().record() | {"digest": hashlib.sha256(b"".join(sorted(self.digests))).hexdigest()}


class StockBatches:
    is_padded = True

    def __init__(
        self,
        dataset: Sequence[Item] | paddle.io.Dataset | None,
        collator: Callable[[list[Item]], Batch],
        batch_size: int,
        layout: Layout,
    ) -> None:
        if dataset is None:
            raise InputError("LoRAGATrainer needs a train_dataset on every rank")
        self._dataset, self._collator = dataset, collator
        self._batch_size, self._layout = batch_size, layout
        self._items: list[Item] = []
        self._per_token = True
        self._stream: Iterator[Item] | None = None
        if isinstance(dataset, paddle.io.IterableDataset) or not hasattr(dataset, "__len__"):
            stream = iter(dataset)  # It may be readable only once, so its first item is put back.
            first = [item for _, item in zip(range(1), stream, strict=False)]
            self._stream = chain(first, stream)
        else:
            first = [dataset[0]] if len(dataset) else []
        if not first:
            raise InputError("train_dataset is empty")
        self.first_batch = self._collate(first)

    def has_token_labels(self) -> bool:
        ids, labels = (np.array(self.first_batch.get(key)) for key in ("input_ids", "labels"))
        return labels.dtype.kind == "i" and ids.shape == labels.shape

    def sample(self, size: int, seed: int, *, per_token: bool) -> Sample:
        """`size` rows with labels. An iterable data set gives its first ones."""
        self._per_token = per_token
        indices, rows, digests, labels = [], [], [], 0
        for index, item in self._candidates(seed):
            batch = self._collate([item])
            row = _token_row(batch) if per_token else _unlabelled_row(batch)
            count = row.label_count if per_token else label_count(batch)
            if count:
                indices.append(index)
                rows.append(row)
                digests.append(b"" if per_token else _digest(batch))
                labels += count
                self._items.append(item)
            if len(rows) == size:
                break
        if not rows:
            raise InputError(f"every label in train_dataset is masked with {IGNORE}")
        return Sample(indices, rows) if per_token else _ItemSample(indices, rows, labels, digests)

    def _candidates(self, seed: int) -> Iterator[tuple[int, Item]]:
        if self._stream is not None:
            return enumerate(self._stream)
        return ((index, self._dataset[index]) for index in map(int, draw_order(len(self._dataset), seed)))

    def halves(self, sample: Sample, middle: int, *, separate: bool) -> tuple[list[MicroBatch], list[MicroBatch]]:
        return self._batches(self._items[:middle]), self._batches(self._items[middle:])

    def _batches(self, items: list[Item]) -> list[MicroBatch]:
        """This replica's share of `items`."""
        own, batches = items[self._layout.replica :: self._layout.replicas], []
        for start in range(0, len(own), self._batch_size):
            inputs = self._full_batch(own[start : start + self._batch_size])
            labels = inputs.pop("labels", None)
            batches.append(MicroBatch(inputs, labels))
        return batches

    def _full_batch(self, items: Sequence[Item]) -> Batch:
        """Pipelines overlap only batches of one shape, so a short one is filled with rows that have no label."""
        missing = self._batch_size - len(items) if self._layout.stages > 1 and self._per_token else 0
        batch = self._collate([*items, *[items[0]] * missing]) if missing else None
        if batch is None or len(batch["labels"]) != self._batch_size:  # The collator may join rows.
            return self._collate(items)
        batch["labels"][len(items) :] = IGNORE
        return batch

    def _collate(self, items: Sequence[Item]) -> Batch:
        batch = self._collator(copy.deepcopy(list(items)))  # PaddleNLP's collators pad in place.
        if not isinstance(batch, Mapping):
            raise InputError("data_collator must return a dict of the model's arguments")
        return {
            key: paddle.to_tensor(value) if isinstance(value, np.ndarray) else value for key, value in batch.items()
        }


def _token_row(batch: Batch) -> Row:
    if "input_ids" not in batch or "labels" not in batch:
        raise InputError("data_collator must return a dict with input_ids and (already shifted) labels")
    ids, labels = (np.array(batch[key]).reshape(-1) for key in ("input_ids", "labels"))
    if ids.shape != labels.shape:
        raise InputError("data_collator must give one label for each token of input_ids. Otherwise, pass a criterion.")
    real = _real_tokens(batch, len(ids)) | (labels != IGNORE)
    return Row.from_shifted(ids[real], labels[real])


def _unlabelled_row(batch: Batch) -> Row:
    ids = np.array(batch.get("input_ids", []), np.int32).reshape(-1)
    ids = ids[_real_tokens(batch, len(ids))]
    return Row(ids, np.full_like(ids, IGNORE))


def _real_tokens(batch: Batch, count: int) -> np.ndarray:
    mask = batch.get("attention_mask")
    is_flat = mask is not None and mask.ndim == 2 and mask.size == count
    return np.array(mask).reshape(-1).astype(bool) if is_flat else np.ones(count, bool)


def _digest(batch: Batch) -> bytes:
    tensors = [(key, value) for key, value in sorted(batch.items()) if isinstance(value, paddle.Tensor)]
    return hashlib.sha256(b"".join(key.encode() + value.numpy().tobytes() for key, value in tensors)).digest()
