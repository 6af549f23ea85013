"""Hands each target's input and output gradient to its collector, without any parameter gradient."""

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils.sequence_parallel_utils import all_gather

from loraga.compat.layers import full_precision, needing_gradient
from loraga.compat.patching import overridden
from loraga.parallel.placement import Target


def has_gradient(dy: paddle.Tensor) -> paddle.Tensor:
    """For each token, as [tokens, 1]. Paddle's CPU softmax leaves padding a gradient near 1e-32, not zero."""
    return dy.abs().sum(1, keepdim=True) > 1e-20


class Collector(Protocol):
    def add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        """Take a layer's float32 input and output gradient in this process, each as [tokens, features]."""

    def is_finite(self) -> bool: ...


class Tap:
    """A forward hook on one target."""

    def __init__(self, target: Target, collector: Collector, loss_scale: float = 1.0, *, padded: bool = False) -> None:
        """Where the layer may see padding, only tokens with a gradient are counted."""
        self.target = target
        self.collector = collector
        self.tokens = 0
        self._loss_scale = loss_scale
        self._padded = padded

    def __call__(self, layer: nn.Layer, inputs: tuple[paddle.Tensor, ...], output: paddle.Tensor) -> paddle.Tensor:
        if not paddle.is_grad_enabled():  # the first of recompute's two passes
            return output
        # The graph starts at the first target, so the layers below it need no backward pass.
        output = needing_gradient(output)
        held = [inputs[0].detach()]
        output.register_hook(lambda dy: self._add(held.pop(), dy))
        return output

    def _add(self, x: paddle.Tensor, dy: paddle.Tensor) -> None:
        # Operations in a hook are recorded unless told otherwise, which would keep every batch alive.
        with paddle.no_grad(), full_precision():
            x, dy = self._held_part(x, 0), self._held_part(dy, 1)
            if len(x) < len(dy):  # sequence parallelism splits the tokens on one side of a layer
                x = all_gather(x)
            elif len(dy) < len(x):
                dy = all_gather(dy)
            x, dy = x.astype("float32"), dy.astype("float32")
            self.tokens += int(has_gradient(dy).sum()) if self._padded else len(x)
            self.collector.add(x, dy if self._loss_scale == 1 else dy / self._loss_scale)

    def _held_part(self, tensor: paddle.Tensor, axis: int) -> paddle.Tensor:
        """[tokens, features], where a layer may take or give the features of all its shards."""
        tensor = tensor.reshape([-1, tensor.shape[-1]])
        weight = self.target.weight
        if axis == weight.axis and tensor.shape[1] == weight.shape[axis]:
            return paddle.index_select(tensor, paddle.to_tensor(weight.indices), 1)
        return tensor


@contextmanager
def tapped(model: nn.Layer, taps: Sequence[Tap]) -> Iterator[None]:
    """`model` as its frozen base, without dropout, with `taps` on. All of it is undone afterwards."""
    with ExitStack() as stack:
        for layer in model.sublayers(include_self=True):
            stack.enter_context(overridden(layer, training=False))
        for parameter in model.parameters():
            if not parameter.stop_gradient:
                parameter.stop_gradient = True
                stack.callback(setattr, parameter, "stop_gradient", False)
        for tap in taps:
            stack.enter_context(overridden(tap.target.layer, disable_lora=True))
            stack.callback(tap.target.layer.register_forward_post_hook(tap).remove)
        yield


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Data sets, collators and fleet may all draw from the global generators."""
    python_state, numpy_state, paddle_state = random.getstate(), np.random.get_state(), paddle.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        paddle.set_rng_state(paddle_state)
