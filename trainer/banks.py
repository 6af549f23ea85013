"""Lays factors of one shape end to end, so that averaging, clipping and the update each take one operation for all."""

import math
from collections.abc import Sequence
from dataclasses import replace

import paddle

from loraga.parallel.placement import Placement

Parameters = Sequence[tuple[Placement, paddle.Tensor]]

_MOST_ENTRIES = 2**22  # Sharding deals out whole banks, so none should be a large share of a large adapter.
_MARKS = ("is_distributed", "no_sync", "sequence_parallel")  # These are fleet's.


class Banks:
    """Each bank is a parameter that only the optimizer knows. The model's own parameters become views of it."""

    def __init__(self) -> None:
        self._banks: list[tuple[paddle.Tensor, list[paddle.Tensor]]] = []

    def join(self, parameters: Parameters) -> list[tuple[Placement, paddle.Tensor]]:
        """What to train in the place of `parameters`."""
        groups: dict[object, list[list[tuple[Placement, paddle.Tensor]]]] = {}
        for placement, parameter in parameters:
            alike = groups.setdefault(_kind(placement, parameter), [[]])
            if alike[-1] and sum(math.prod(p.shape) for _, p in [*alike[-1], (placement, parameter)]) > _MOST_ENTRIES:
                alike.append([])
            alike[-1].append((placement, parameter))
        return [self._bank(group) if len(group) > 1 else group[0] for alike in groups.values() for group in alike]

    @paddle.no_grad()
    def _bank(self, group: Parameters) -> tuple[Placement, paddle.Tensor]:
        (first_placement, first), members = group[0], [parameter for _, parameter in group]
        values = _end_to_end(members)
        bank = paddle.create_parameter(values.shape, values.dtype, default_initializer=paddle.nn.initializer.Constant())
        values._share_underline_tensor_to(bank)
        bank.optimize_attr = dict(first.optimize_attr)
        for mark in _MARKS:
            setattr(bank, mark, getattr(first, mark))
        start = 0
        for placement, member in group:
            bank._slice(start, start + len(placement.names))._share_buffer_to(member)
            start += len(placement.names)
        self._banks.append((bank, members))
        return replace(first_placement, members=tuple(name for at, _ in group for name in at.names)), bank

    @paddle.no_grad()
    def collect_gradients(self) -> None:
        """Move the gradients from the model's parameters to their banks."""
        for bank, members in self._banks:
            gradients = [paddle.zeros_like(p) if p._grad_ivar() is None else p._grad_ivar() for p in members]
            bank._copy_gradient_from(_end_to_end(gradients))
            for member in members:
                member.clear_gradient(False)


def _kind(placement: Placement, parameter: paddle.Tensor) -> object:
    """Parameters of one kind are split alike, and are treated alike by fleet and by the optimizer."""
    indices = None if placement.indices is None else placement.indices.tobytes()
    marks = (getattr(parameter, mark, None) for mark in _MARKS)
    which = placement.name.rpartition(".")[2]
    return which, placement.shape, placement.axis, indices, parameter.optimize_attr["learning_rate"], *marks


def _end_to_end(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    return paddle.concat([tensor.reshape([-1, *tensor.shape[-2:]]) for tensor in tensors])
