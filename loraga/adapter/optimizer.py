"""The whitened optimizer. docs/method.md gives its formulas."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import AdamW
from paddle.optimizer.lr import LRScheduler

from loraga.adapter.files import WHITENING_PARTS, Tensors
from loraga.adapter.layers import applied_init
from loraga.adapter.live import factor_parameters
from loraga.compat.layers import full_precision
from loraga.config.method import WHITENED_BETAS
from loraga.errors import InputError, abbreviate
from loraga.factors.whitening import Whitening, equalized, unsplit
from loraga.parallel.layout import Layout
from loraga.tensor_file import Shape

Pair = tuple[paddle.Tensor, paddle.Tensor]  # These are a parameter and its gradient.


class _Kind(NamedTuple):
    """Factors of the same kind can be stacked and stepped together."""

    is_b: bool
    shape: Shape
    is_split: bool


class WhitenedOptimizer(AdamW):
    """Steps each LoRA factor along its whitened and equalized momentum. Other parameters get AdamW's step.

    Its state has AdamW's names and shapes, so fleet's wrappers and a stock Trainer's checkpoints handle it.
    """

    def __init__(
        self,
        model: nn.Layer,
        learning_rate: float | LRScheduler,
        *,
        beta1: float = WHITENED_BETAS[0],
        beta2: float = WHITENED_BETAS[1],
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        grad_clip: nn.clip.ClipGradBase | None = None,
        parameters: Iterable[paddle.Tensor] | None = None,
        whitening: Tensors | None = None,
    ) -> None:
        """`parameters` are all of `model`'s by default, and `whitening` is that of the init that it was given."""
        init = applied_init(model)
        if whitening is None and init is not None:
            whitening = init.whitening
        if whitening is None:
            raise InputError(
                "WhitenedOptimizer needs a model with a whitened init. Initialize it with "
                "LoRAGAConfig(method='whitened'), or apply such an init with loraga.apply_init()."
            )
        listed = list(model.parameters() if parameters is None else parameters)
        if any(isinstance(entry, dict) for entry in listed):
            raise InputError("WhitenedOptimizer takes a list of parameters, not parameter groups.")
        super().__init__(
            learning_rate, beta1, beta2, epsilon, listed, weight_decay, grad_clip=grad_clip, multi_precision=True
        )
        self._stored, self._layout = whitening, Layout.current()
        self._placements = {parameter.name: placement for placement, parameter in factor_parameters(model)}
        needed = [f"{placement.name}.{part}" for placement in self._placements.values() for part in WHITENING_PARTS]
        lacking = [name for name in needed if name not in whitening]
        if lacking:
            raise InputError(f"the whitening lacks {abbreviate(lacking)}")
        self._stacks: dict[_Kind, tuple[list[str], Whitening]] = {}

    def _create_optimization_pass(self, parameters_and_grads: Sequence[Pair], param_group_idx: int = 0) -> Any:
        """Paddle calls this after clipping, with the parameters that this process owns."""
        others = [pair for pair in parameters_and_grads if pair[0].name not in self._placements]
        result = super()._create_optimization_pass(others, param_group_idx)
        if self._get_auxiliary_var("found_inf"):  # The float16 gradient overflowed, so the step is skipped.
            return result
        groups: dict[_Kind, list[Pair]] = {}
        for parameter, gradient in parameters_and_grads:
            placement = self._placements.get(parameter.name)
            if gradient is not None and placement:
                kind = _Kind(placement.name.endswith("lora_B"), placement.shape, placement.axis is not None)
                groups.setdefault(kind, []).append((parameter, gradient))
        block = paddle.base.framework.default_main_program().global_block()
        with full_precision():
            for kind, pairs in groups.items():
                self._create_accumulators(block, [parameter for parameter, _ in pairs])
                self._step_stack(kind, pairs)
        return result

    def _step_stack(self, kind: _Kind, pairs: list[Pair]) -> None:
        """Factors of one shape move together as a stack [factors, n, r], where n is the layer's input or output."""
        parameters, is_b = [parameter for parameter, _ in pairs], kind.is_b
        whitening, length = self._whitening(kind, parameters), kind.shape[is_b]
        first, second, powers = (
            [self._get_accumulator_master(name, parameter) for parameter in parameters]
            for name in ("moment1", "moment2", "beta2_pow_acc")
        )
        beta1, beta2, power = self._beta1, self._beta2, paddle.stack(powers).to(paddle.get_device()).unsqueeze(-1)

        gradient = _stacked([gradient for _, gradient in pairs], is_b)
        momentum = _averaged(_stacked(first, is_b), gradient, beta1)
        whitened = whitening.transposed_times(_averaged(momentum, gradient, beta1))  # Nesterov's look ahead
        squares = whitened * whitened
        history = _averaged(_stacked(second, is_b), squares, beta2)
        # Equalizing forgets the gradient's size. This restores its size relative to recent ones, so that the steps
        # of an expert die away once no token reaches it.
        sums = paddle.stack([tensor.sum([1, 2], keepdim=True) for tensor in (squares, history)])
        now, usual = whitening.total(sums) / (length * whitened.shape[2])
        size = now.sqrt() / ((usual / (1 - power)).sqrt() + self._epsilon)
        steps = whitening.times(equalized(whitened, length, whitening.total) * size)

        parts = zip(*(_unstacked(stack, is_b) for stack in (steps, momentum, history)), strict=True)
        values = [self._value(parameter) for parameter in parameters]
        is_zero, rate = (_stacked(values, False).abs().amax([1, 2]) == 0).tolist(), self.get_lr()
        for index, (step, new_first, new_second) in enumerate(parts):
            paddle.assign(new_first, first[index])
            paddle.assign(new_second, second[index])
            powers[index].scale_(beta2)
            parameter = parameters[index]
            self._move(parameter, self._first_step(parameter, step) if is_zero[index] else step, rate)

    def _first_step(self, parameter: paddle.Tensor, step: paddle.Tensor) -> paddle.Tensor:
        """The step of a B that is still zero. It comes from the init's sample, which is less noisy than one batch.

        That may be in a later step than the first, since a warm-up starts at a rate of 0.
        """
        placement = self._placements[parameter.name]
        name = f"{placement.name}.first_step"
        if name not in self._stored or not self._stored[name].any():  # An expert without tokens has none.
            return step
        return paddle.to_tensor(np.array(placement.take(self._stored[name])))

    def _value(self, parameter: paddle.Tensor) -> paddle.Tensor:
        return self._master_weights.get(parameter.name, parameter)  # A 16-bit factor has a float32 master.

    def _move(self, parameter: paddle.Tensor, step: paddle.Tensor, rate: float) -> None:
        rate *= parameter.optimize_attr["learning_rate"]  # LoRA+ sets this.
        value = self._value(parameter)
        if self._weight_decay:
            value.scale_(1 - rate * self._weight_decay)
        value.subtract_(step.scale(rate))
        if value is not parameter:
            paddle.assign(value.astype(parameter.dtype), parameter)

    def _whitening(self, kind: _Kind, parameters: list[paddle.Tensor]) -> Whitening:
        """The rows of these factors' whitenings that this process holds. They stay on the device between steps."""
        placements = [self._placements[parameter.name] for parameter in parameters]
        names = [placement.name for placement in placements]
        if kind not in self._stacks or self._stacks[kind][0] != names:
            scale, directions = (
                paddle.to_tensor(np.stack([self._stored[f"{p.name}.{part}"][p.held(kind.is_b)] for p in placements]))
                for part in WHITENING_PARTS
            )
            over_shards = partial(self._layout.sum_over_stage, shards=True, replicas=False)
            total = over_shards if kind.is_split else unsplit
            self._stacks[kind] = names, Whitening(scale, directions, total)
        return self._stacks[kind][1]


def _averaged(old: paddle.Tensor, new: paddle.Tensor, beta: float) -> paddle.Tensor:
    return old.scale(beta).add_(new.scale(1 - beta))  # On CPU, `paddle.lerp` takes several times as long.


def _stacked(tensors: list[paddle.Tensor], transposed: bool) -> paddle.Tensor:
    stack = paddle.stack(tensors).astype("float32")
    return stack.transpose([0, 2, 1]).contiguous() if transposed else stack


def _unstacked(stack: paddle.Tensor, transposed: bool) -> list[paddle.Tensor]:
    return paddle.unbind(stack.transpose([0, 2, 1]).contiguous() if transposed else stack)
