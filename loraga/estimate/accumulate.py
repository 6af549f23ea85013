"""Runs an objective's sample through the frozen base, with a tap on each target that feeds its collector."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils.sequence_parallel_utils import all_gather

from loraga import console
from loraga.compat.layers import full_precision, needing_gradient
from loraga.compat.patching import overridden
from loraga.errors import InputError, LoRAGAError, abbreviate
from loraga.estimate.setup import Setup
from loraga.model.tiles import Tiles
from loraga.objective import Objective
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Pause
from loraga.parallel.placement import Target, find_targets
from loraga.spec.names import expert_index


def has_gradient(dy: paddle.Tensor) -> paddle.Tensor:
    """For each token, as [tokens, 1]. Paddle's CPU softmax leaves padding a gradient near 1e-32, not zero."""
    return dy.abs().sum(1, keepdim=True) > 1e-20


class Collector(Protocol):
    def add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles) -> None:
        """Take a layer's float32 input and output gradient in this process, each as [tokens, features].

        `tiles` say which of the target's modules each token has passed through.
        """

    def is_finite(self) -> bool: ...


class Tap:
    """A forward hook on one target."""

    def __init__(self, target: Target, collector: Collector, loss_scale: float = 1.0, *, padded: bool = False) -> None:
        """Where the layer may see padding, only tokens with a gradient are counted."""
        self.target = target
        self.collector = collector
        self.tokens = np.zeros(len(target.modules), np.int64)
        self._loss_scale = loss_scale
        self._padded = padded

    def __call__(self, layer: nn.Layer, inputs: tuple[Any, ...], output: paddle.Tensor) -> paddle.Tensor:
        if not paddle.is_grad_enabled():  # the first of recompute's two passes
            return output
        # The graph starts at the first target, so the layers below it need no backward pass.
        output = needing_gradient(output)
        held = [inputs[0].detach()]
        tiles = inputs[1].among(self.target.slots) if self.target.slots else None
        output.register_hook(lambda dy: self._add(held.pop(), dy, tiles))
        return output

    def _add(self, x: paddle.Tensor, dy: paddle.Tensor, tiles: Tiles | None) -> None:
        # Operations in a hook are recorded unless told otherwise, which would keep every batch alive.
        with paddle.no_grad(), full_precision():
            x, dy = self._held_part(x, 0), self._held_part(dy, 1)
            if len(x) < len(dy):  # sequence parallelism splits the tokens on one side of a layer
                x = all_gather(x)
            elif len(dy) < len(x):
                dy = all_gather(dy)
            tiles = tiles or Tiles.whole(len(x))
            x, dy = x.astype("float32"), tiles.masked(dy.astype("float32"))
            self.tokens += self._with_gradient(dy, tiles) if self._padded else tiles.counts
            self.collector.add(x, dy if self._loss_scale == 1 else dy / self._loss_scale, tiles)

    def _with_gradient(self, dy: paddle.Tensor, tiles: Tiles) -> np.ndarray:
        by_tile = has_gradient(dy).numpy().reshape(len(tiles.experts), -1).sum(1)
        return np.bincount(tiles.experts, by_tile, len(self.tokens)).astype(np.int64)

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


C = TypeVar("C", bound=Collector)


@dataclass(frozen=True)
class Collected(Generic[C]):
    collectors: list[tuple[Target, C]]
    tokens: dict[str, int]  # So many reached each module, in all replicas together.
    loss: float


def accumulate(
    setup: Setup,
    objective: Objective,
    start: Callable[[Target], C],
    *,
    halfway: Callable[[C], None] | None = None,
    separate: bool = False,
    hide_progress: bool = False,
) -> Collected[C]:
    """`start` makes each target's empty collector. `halfway` is called for each after half of the sample.

    A token that rows share brings the sum of their gradients. A collector that is not linear in the gradient needs
    the rows to be `separate`.
    """
    sample, layout, is_padded = objective.sample, setup.layout, setup.batcher.is_padded
    with layout.all_or_raise():
        first, second = setup.batcher.halves(sample, len(sample.rows) // 2 if halfway else 0, separate=separate)
    targets, loss_scale = find_targets(setup.model), setup.loss_scale
    collectors: list[C] = []

    def note_first_half() -> None:
        if halfway:
            for collector in collectors:
                halfway(collector)

    while True:
        collectors[:] = [start(target) for target in targets]
        taps = [
            Tap(target, collector, loss_scale, padded=is_padded and expert_index(target.modules[0]) is not None)
            for target, collector in zip(targets, collectors, strict=True)
        ]
        hidden = hide_progress or setup.hide_progress
        bar = console.progress("Estimating gradients", len(first + second), "batch", hidden=hidden)
        with bar, tapped(setup.model, taps):
            pause = Pause(len(first), note_first_half)
            loss = objective.backward(setup.passes, first + second, loss_scale, bar.update, pause)
        tokens, broken = _tally(taps, layout)
        if idle := [name for name, count in tokens.items() if not count and expert_index(name) is None]:
            raise InputError(
                f"no gradient reached {abbreviate(idle)}: the loss never calls them. Leave them out of target_modules."
            )
        if not broken:
            break
        if loss_scale <= 1:
            raise LoRAGAError(
                f"the gradient is NaN or infinite in {abbreviate(broken)}. Check the weights and the data."
            )
        loss_scale = max(1.0, loss_scale / 16)
        console.say(f"The gradient overflowed. Estimating again with loss scale {loss_scale:g}.")
        taps.clear()  # The next attempt needs their memory.
        collectors.clear()

    if not is_padded:  # A token that was shared or skipped counts as seen.
        total = sum(row.size for row in sample.rows)
        tokens = Counter({name: total if expert_index(name) is None else count for name, count in tokens.items()})
    return Collected(list(zip(targets, collectors, strict=True)), tokens, loss)


def _tally(taps: list[Tap], layout: Layout) -> tuple[Counter[str], list[str]]:
    """Over all processes: the tokens that each module saw, and the modules whose sums are not finite."""
    tokens: Counter[str] = Counter()
    broken: set[str] = set()
    own = [(tap.target.modules, tap.tokens * (layout.tp_rank == 0), tap.collector.is_finite()) for tap in taps]
    for report in layout.gather(own):
        for names, counts, is_finite in report:
            tokens.update(dict(zip(names, counts.tolist(), strict=True)))
            broken.update(() if is_finite else names)
    return tokens, [name for name in tokens if name in broken]
