"""Replaces the parts of fleet that assume a GPU."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import tensor_parallel
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication


def install() -> None:
    dist.ParallelEnv._device_id = 0  # PipelineLayer reads it, and only GPU builds set it.
    tensor_parallel.broadcast_input_data = _broadcast_inputs  # Fleet's own asserts a GPU.
    mp_ops._C_ops = _Kernels()  # The tensor-parallel kernels raise on CPU.
    # The batched exchange needs NCCL's grouped calls and partial sends.
    p2p_communication._batched_p2p_ops = p2p_communication._p2p_ops = _exchange


def _broadcast_inputs(hcg: Any, *inputs: Any, **kwargs: Any) -> tuple[Any, Any]:
    for tensor in paddle.utils.flatten([inputs, kwargs]):
        if isinstance(tensor, paddle.Tensor):
            dist.broadcast(tensor, hcg.get_model_parallel_group_src_rank(), hcg.get_model_parallel_group())
    return inputs, kwargs


def _exchange(send_prev: Any, recv_prev: Any, send_next: Any, recv_next: Any, hcg: Any) -> list[Any]:
    """All sends, then all receives. Sends don't wait here, so no ring of stages can deadlock."""
    before, after = hcg._get_p2p_prev_rank(), hcg._get_p2p_next_rank()
    calls = [
        (dist.send, send_prev, before),
        (dist.send, send_next, after),
        (dist.recv, recv_prev, before),
        (dist.recv, recv_next, after),
    ]
    for call, tensors, peer in calls:
        if tensors is not None:
            for tensor in tensors if isinstance(tensors, tuple) else (tensors,):
                call(tensor, peer, hcg.get_pipe_parallel_group())
    return []


class _Concat(paddle.autograd.PyLayer):
    """Joins the ranks' tensors along the last axis."""

    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, group: Any) -> paddle.Tensor:
        ctx.group = group
        parts: list[paddle.Tensor] = []
        dist.all_gather(parts, tensor.contiguous(), group)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return paddle.split(gradient, ctx.group.nranks, axis=-1)[ctx.group.rank].contiguous()


class _Kernels:
    """`paddle._C_ops`, with the missing kernels written in ordinary operations."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle._C_ops, name)

    def c_identity(self, tensor: paddle.Tensor, *unused: Any) -> paddle.Tensor:
        return tensor.clone()

    def c_split(self, tensor: paddle.Tensor, rank: int, size: int, *unused: Any) -> paddle.Tensor:
        return paddle.split(tensor, size, axis=-1)[rank].contiguous()

    def c_concat(self, tensor: paddle.Tensor, rank: int, size: int, group_id: int, *unused: Any) -> paddle.Tensor:
        return _Concat.apply(tensor, dist.get_group(group_id))

    def c_softmax_with_cross_entropy(
        self, logits: paddle.Tensor, labels: paddle.Tensor, ignore: int, group_id: int, rank: int, size: int
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        whole = self.c_concat(logits, rank, size, group_id)
        softmax, loss = paddle._C_ops.cross_entropy_with_softmax(whole, labels, False, True, True, ignore, -1)
        return self.c_split(softmax, rank, size), loss
