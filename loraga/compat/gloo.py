"""Completes Paddle's Gloo process group, so that fleet can use it as it uses NCCL's."""

import ctypes
import os
import socket
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import psutil
from paddle.base import core
from paddle.distributed import collective, parallel

from loraga.compat import stores
from loraga.compat.mailbox import Mailbox
from loraga.errors import LoRAGAError

_Gloo = core.ProcessGroupGloo
_NOTHING = np.empty(0, np.float32)
_SMALL = 2**16  # A sum of up to this many elements goes over the mailbox instead of Gloo.


class _Done:
    """The task of a call that has already finished."""

    def wait(self, *args: Any) -> bool:
        return True

    is_completed = synchronize = wait


class _Groups:
    """Creates the process groups, and carries what Gloo can't through a mailbox.

    Group n uses the mailbox's channel 2n for `meet`, and channel 2n + 1 for tensors that go from one rank to another.
    """

    def __init__(self) -> None:
        self._create = collective._new_process_group_impl
        self._ids: dict[Any, int] = {}
        self._stores: list[Any] = []
        self._mailbox: Mailbox

    def create(self, backend: str, store: Any, rank: int, size: int, name: str, *args: Any, **options: Any) -> Any:
        group_id = options.get("group_id", 0)
        host = os.environ["PADDLE_CURRENT_ENDPOINT"].rsplit(":", 1)[0]
        if group_id == 0:
            # Gloo would listen at the address of the host's name, which is 127.0.1.1 on Debian and Ubuntu.
            address = "127.0.0.1" if host.startswith("127.") else socket.gethostbyname(host)
            for interface, entries in psutil.net_if_addrs().items():
                if any(entry.address == address for entry in entries):
                    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            self._mailbox = Mailbox(store, host, rank)
        else:  # Groups that share a store would overwrite each other's addresses in it.
            store = stores.for_group(store, host, group_id, hosting=rank == 0)
            self._stores.append(store)
        group = self._create(backend, store, rank, size, name, *args, **options)
        self._ids[group] = group_id
        return group

    def _ranks(self, group: Any) -> list[int]:
        return collective._group_map[self._ids[group]].ranks

    def meet(self, group: Any, addend: np.ndarray = _NOTHING) -> bytes:
        """Wait for every rank of `group`, so that Gloo's timeout of 30 seconds starts only when all have arrived.

        Returns the sum of the ranks' float32 `addend`.
        """
        channel = 2 * self._ids[group]
        leader, *others = self._ranks(group)
        if group.rank() != 0:
            self._mailbox.send(leader, channel, addend.tobytes())
            return bytes(self._mailbox.receive(leader, channel))
        parts = (np.frombuffer(self._mailbox.receive(peer, channel), np.float32) for peer in others)
        total = sum(parts, addend.ravel()).tobytes()
        for peer in others:
            self._mailbox.send(peer, channel, total)
        return total

    def send(self, group: Any, tensor: paddle.Tensor, dst: int) -> _Done:
        self._mailbox.send(self._ranks(group)[dst], 2 * self._ids[group] + 1, tensor.numpy().tobytes())
        return _Done()

    def recv(self, group: Any, tensor: paddle.Tensor, src: int) -> _Done:
        payload = self._mailbox.receive(self._ranks(group)[src], 2 * self._ids[group] + 1)
        size = int(tensor.size) * tensor.element_size()
        if len(payload) != size or not tensor.is_contiguous():
            raise LoRAGAError(
                f"a stage expected a tensor of shape {list(tensor.shape)} but was sent {len(payload)} bytes. "
                "Pad the micro-batches of a pipeline to one length."
            )
        if size:
            ctypes.memmove(tensor.data_ptr(), (ctypes.c_char * size).from_buffer(payload), size)
        return _Done()

    def all_to_all(
        self, group: Any, output: paddle.Tensor, tensor: paddle.Tensor, received: list[int], sent: list[int]
    ) -> _Done:
        channel, ranks = 2 * self._ids[group] + 1, self._ranks(group)
        parts = [part.tobytes() for part in np.split(tensor.numpy(), np.cumsum(sent)[:-1])]
        others = [index for index in range(len(ranks)) if index != group.rank()]
        for index in others:
            self._mailbox.send(ranks[index], channel, parts[index])
        for index in others:
            parts[index] = bytes(self._mailbox.receive(ranks[index], channel))
        payload = b"".join(parts)
        if len(payload) != int(output.size) * output.element_size():
            raise LoRAGAError(f"an all-to-all expected {received} rows but was sent {len(payload)} bytes")
        ctypes.memmove(output.data_ptr(), payload, len(payload))
        return _Done()


def install() -> None:
    groups = _Groups()
    collective._new_process_group_impl = parallel._new_process_group_impl = groups.create

    gathers, sums = ("all_gather", "all_gather_into_tensor", "gather"), ("all_reduce", "allreduce", "reduce")
    for name in (*gathers, *sums, "barrier", "broadcast", "scatter"):
        setattr(_Gloo, name, _after_meeting(getattr(_Gloo, name), groups))
    # Gloo's own send and recv also fail in a group of more than two ranks.
    _Gloo.send = lambda group, tensor, dst, sync_op=True: groups.send(group, tensor, dst)
    _Gloo.recv = lambda group, tensor, src, sync_op=True: groups.recv(group, tensor, src)

    _Gloo.all_reduce = _small_sums_in_meeting(_Gloo.all_reduce, groups)

    # Gloo has no all-to-all, no average and no reduce-scatter.
    _Gloo.all_to_all_single = lambda group, *args: groups.all_to_all(group, *args[:4])
    _Gloo.all_reduce = _with_average(_Gloo.all_reduce)
    _Gloo.reduce = _with_average(_Gloo.reduce)
    _Gloo.reduce_scatter_tensor = _reduce_scatter

    # Gloo rejects the calls that are named after a GPU's stream.
    streamed = ("all_gather", "all_gather_into_tensor", "broadcast", "reduce", "reduce_scatter_tensor")
    for name in (*streamed, "send", "recv"):
        setattr(_Gloo, f"{name}_on_calc_stream", _synchronous(getattr(_Gloo, name)))
    _Gloo.all_reduce_on_calc_stream = lambda group, tensor, op=core.ReduceOp.SUM: group.all_reduce(tensor, op, True)

    # DataParallel's reducer calls Gloo from C++, so its ranks meet as late as Python allows.
    forward = paddle.DataParallel.forward

    def forward_then_meet(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        outputs = forward(self, *inputs, **kwargs)
        if self.grad_need_sync and paddle.is_grad_enabled():
            groups.meet(self.group.process_group)
        return outputs

    paddle.DataParallel.forward = forward_then_meet


def _after_meeting(call: Callable[..., Any], groups: _Groups) -> Callable[..., Any]:
    def meet_then_call(group: Any, *args: Any, **kwargs: Any) -> Any:
        groups.meet(group)
        task = call(group, *args, **kwargs)
        task.wait()
        return task

    return meet_then_call


def _small_sums_in_meeting(all_reduce: Callable[..., Any], groups: _Groups) -> Callable[..., Any]:
    """A Gloo call takes milliseconds however little it carries, and tensor parallelism makes thousands."""

    def reduce(group: Any, tensor: paddle.Tensor, op: Any, sync_op: bool) -> Any:
        is_small = 0 < tensor.size <= _SMALL and tensor.dtype == paddle.float32 and tensor.is_contiguous()
        if not is_small or op != core.ReduceOp.SUM:
            return all_reduce(group, tensor, op, sync_op)
        total = groups.meet(group, tensor.numpy())
        ctypes.memmove(tensor.data_ptr(), total, len(total))
        return _Done()

    return reduce


def _synchronous(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda group, *args: call(group, *args, True)


def _with_average(call: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(group: Any, tensor: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
        averages = [isinstance(arg, core.ReduceOp) and arg == core.ReduceOp.AVG for arg in args]
        summing = [core.ReduceOp.SUM if average else arg for arg, average in zip(args, averages, strict=True)]
        task = call(group, tensor, *summing, **kwargs)
        if any(averages):
            with paddle.no_grad():
                tensor.scale_(1 / group.size())
        return task

    return reduce


def _reduce_scatter(group: Any, output: paddle.Tensor, tensor: paddle.Tensor, op: Any, sync_op: bool) -> _Done:
    with paddle.no_grad():
        total = tensor.clone()
        group.all_reduce(total, op, True)
        rows = len(total) // group.size()
        paddle.assign(total[group.rank() * rows : (group.rank() + 1) * rows].contiguous(), output)
    return _Done()
