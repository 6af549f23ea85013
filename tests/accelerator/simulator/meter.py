"""Counts what a stretch of code asks of the simulated device."""

import ctypes
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import paddle
from paddle.autograd import PyLayer

_OPERATOR_FLAG = "FLAGS_low_precision_op_list"  # With it, Paddle counts the calls of each kernel.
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
    paddle.base.core.clear_low_precision_op_list()
    paddle.set_flags({_OPERATOR_FLAG: 1})
    with ExitStack() as stack:
        for owner, name in [(paddle, "to_tensor"), *((paddle.Tensor, name) for name in _TO_HOST)]:
            stack.enter_context(patch.object(owner, name, _as_transfer(getattr(owner, name))))
        yield result
    paddle.set_flags({_OPERATOR_FLAG: 0})
    kernels = paddle.base.core.get_low_precision_op_list()
    result |= {
        "operators": _counts["stand-ins"] + sum(int(n) for calls in kernels.values() for n in _by_dtype(calls)),
        "transfers": _counts["transfers"],
        "collectives": plugin().collective_calls() - before,
        "widest float32 product": max(_counts["widest"], plugin().take_widest_float32_product()),
    }


def _by_dtype(calls):
    return calls.split(",") if isinstance(calls, str) else calls


@contextmanager
def _counted_once(kind):
    global _depth
    if not _depth:
        _counts[kind] += 1
        _counts["widest"] = max(_counts["widest"], plugin().take_widest_float32_product())
    flags = paddle.get_flags(_OPERATOR_FLAG)
    paddle.set_flags({_OPERATOR_FLAG: 0})
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        paddle.set_flags(flags)
        plugin().take_widest_float32_product()


def _as_transfer(function):
    def transfer(*args, **options):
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
