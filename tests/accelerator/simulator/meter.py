"""Counts what a stretch of code asks of the simulated device."""

import ctypes
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import paddle
from paddle import profiler
from paddle.autograd import PyLayer

_COUNTED_ONCE = "counted once"  # The profiler's events of this name hold kernels that are not to be counted.
_TO_HOST = ("numpy", "item", "tolist", "cpu", "__float__", "__int__", "__index__", "__bool__")
_counts = Counter()
_depth = 0  # Inside a transfer or a stand-in, nothing further is counted.


def plugin():
    return ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], "libsim.so")))


@contextmanager
def counting():
    """Yields the counts, which are filled in at the end."""
    result, before = {}, plugin().collective_calls()
    _counts.clear()
    plugin().take_widest_float32_product()
    # Unlike Paddle's list of operators, its profiler also sees the kernels of the backward pass.
    trace = profiler.Profiler(targets=[profiler.ProfilerTarget.CPU], on_trace_ready=lambda trace: None)
    with trace, ExitStack() as stack:
        for owner, name in [(paddle, "to_tensor"), *((paddle.Tensor, name) for name in _TO_HOST)]:
            stack.enter_context(patch.object(owner, name, _as_transfer(getattr(owner, name), owner is paddle)))
        yield result
    result |= {
        "operators": _counts["stand-ins"] + sum(map(_kernels_in, trace.profiler_result.get_data().values())),
        "transfers": _counts["transfers"],
        "collectives": plugin().collective_calls() - before,
        "widest float32 product": max(_counts["widest"], plugin().take_widest_float32_product()),
    }


def _kernels_in(event):
    if event.name == _COUNTED_ONCE:
        return 0
    return 1 if event.name.endswith(" kernel launch") else sum(map(_kernels_in, event.children_node))


@contextmanager
def _counted_once(kind):
    global _depth
    if not _depth:
        _counts[kind] += 1
        _counts["widest"] = max(_counts["widest"], plugin().take_widest_float32_product())
    _depth += 1
    try:
        with profiler.RecordEvent(_COUNTED_ONCE):
            yield
    finally:
        _depth -= 1
        plugin().take_widest_float32_product()


def _as_transfer(function, is_upload):
    def transfer(*args, **options):
        if not is_upload and args[0].place.is_cpu_place():  # It is on the host already.
            return function(*args, **options)
        with _counted_once("transfers"):
            return function(*args, **options)

    return transfer


def as_one_operator(stand_in):
    """`stand_in`, whose forward and backward pass each count as the one kernel that they stand for."""

    class Operator(PyLayer):
        @staticmethod
        def forward(ctx, call, *tensors):
            ctx.inputs = [tensor.detach() for tensor in tensors]
            for own in ctx.inputs:
                own.stop_gradient = False
            with _counted_once("stand-ins"), paddle.enable_grad():
                ctx.output = call(ctx.inputs)
            return ctx.output.detach()

        @staticmethod
        def backward(ctx, gradient):
            with _counted_once("stand-ins"), paddle.amp.auto_cast(False):
                return tuple(paddle.grad(ctx.output, ctx.inputs, gradient))

    def operator(*args):
        places = [index for index, arg in enumerate(args) if isinstance(arg, paddle.Tensor) and not arg.stop_gradient]
        if not places or not paddle.is_grad_enabled():
            with _counted_once("stand-ins"):
                return stand_in(*args)
        others = []

        def call(inputs):  # Only a kernel's first output has a gradient.
            result = stand_in(*(inputs[places.index(i)] if i in places else arg for i, arg in enumerate(args)))
            first, *others[:] = result if isinstance(result, tuple) else (result,)
            return first

        output = Operator.apply(call, *(args[index] for index in places))
        return (output, *others) if others else output

    return operator
