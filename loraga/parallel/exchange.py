"""All-to-all exchanges within a group."""

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayerContext
from paddle.distributed.communication.group import Group


def exchange_counts(counts: paddle.Tensor, group: Group) -> paddle.Tensor:
    """Row i goes to rank i, and row i of the result comes from it."""
    ones = [1] * group.nranks
    return _all_to_all(counts, ones, ones, group)


def exchange_rows(rows: paddle.Tensor, sent: list[int], received: list[int], group: Group) -> paddle.Tensor:
    """Send each rank its count of `rows` in turn. Their gradients travel back the same way."""
    return _Exchange.apply(rows, sent, received, group)


def _all_to_all(rows: paddle.Tensor, sent: list[int], received: list[int], group: Group) -> paddle.Tensor:
    result = paddle.empty([sum(received), *rows.shape[1:]], rows.dtype)
    dist.alltoall_single(result, rows.contiguous(), sent, received, group)
    return result


class _Exchange(paddle.autograd.PyLayer):
    @staticmethod
    def forward(
        ctx: PyLayerContext, rows: paddle.Tensor, sent: list[int], received: list[int], group: Group
    ) -> paddle.Tensor:
        ctx.way_back = (received, sent, group)
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: PyLayerContext, gradient: paddle.Tensor) -> paddle.Tensor:
        return _all_to_all(gradient, *ctx.way_back)
