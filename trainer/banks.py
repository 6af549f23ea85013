"""Lays factors of one shape end to end, so that averaging, clipping and the update each take one operation for all."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import paddle

from loraga.compat.layers import end_to_end, parts_of
from loraga.parallel.placement import Placement

Parameters = Sequence[tuple[Placement, paddle.Tensor]]

_MOST_ENTRIES = 2**22  # Sharding deals out whole banks, so none should be a large share of a large adapter.
_MARKS = ("is_distributed", "no_sync", "sequence_parallel")  # These are fleet's.


class Banks:
    """Each bank is a parameter that only the optimizer knows. Use it only within `filled`."""

    def __init__(self) -> None:
        self._banks: list[tuple[paddle.Tensor, list[paddle.Tensor]]] = []

    def join(self, parameters: Parameters) -> list[tuple[Placement, paddle.Tensor]]:
        """What to train in the place of `parameters`."""
        groups: dict[object, list[list[tuple[Placement, paddle.Tensor]]]] = {}
        entries: Counter[object] = Counter()  # So many are in each kind's last group.
        for placement, parameter in parameters:
            kind, size = _kind(placement, parameter), math.prod(parameter.shape)
            alike = groups.setdefault(kind, [[]])
            if alike[-1] and entries[kind] + size > _MOST_ENTRIES:
                alike.append([])
                entries[kind] = 0
            entries[kind] += size
            alike[-1].append((placement, parameter))
        return [self._bank(group) if len(group) > 1 else group[0] for alike in groups.values() for group in alike]

    def _bank(self, group: Parameters) -> tuple[Placement, paddle.Tensor]:
        (placement, first), names = group[0], tuple(name for at, _ in group for name in at.names)
        zeros = paddle.nn.initializer.Constant(0)
        bank = paddle.create_parameter([len(names), *first.shape[-2:]], first.dtype, default_initializer=zeros)
        bank.optimize_attr = dict(first.optimize_attr)
        for mark in _MARKS:
            setattr(bank, mark, getattr(first, mark))
        self._banks.append((bank, [parameter for _, parameter in group]))
        return replace(placement, members=names), bank

    @contextmanager
    def filled(self) -> Iterator[None]:
        """The banks take their members' values and gradients. Afterwards the members are views of the new values.

        They can't simply stay views: where a device lacks a kernel, Paddle gives its result other memory.
        """
        with paddle.no_grad():
            for bank, members in self._banks:
                gradients = [paddle.zeros_like(p) if p._grad_ivar() is None else p._grad_ivar() for p in members]
                end_to_end(members)._share_buffer_to(bank)
                bank._copy_gradient_from(end_to_end(gradients))
                for member in members:
                    member.clear_gradient(False)
        try:
            yield
        finally:
            for bank, members in self._banks:
                for member, part in zip(members, parts_of(bank, members), strict=True):
                    part._share_buffer_to(member)


def _kind(placement: Placement, parameter: paddle.Tensor) -> object:
    """Parameters of one kind are split alike, and are treated alike by fleet and by the optimizer."""
    indices = None if placement.indices is None else placement.indices.tobytes()
    marks = (getattr(parameter, mark, None) for mark in _MARKS)
    which = placement.name.rpartition(".")[2]
    return which, placement.shape, placement.axis, indices, parameter.optimize_attr["learning_rate"], *marks
