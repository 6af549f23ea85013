"""The whitened optimizer. docs/method.md gives its formulas."""

import math
from collections import Counter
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
from loraga.compat.layers import end_to_end, full_precision, parts_of
from loraga.config.method import STEP_ENTRIES, WHITENED_BETAS
from loraga.errors import InputError, abbreviate
from loraga.factors.whitening import Whitening, entry_sums, equalizer, unsplit
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement
from loraga.tensor_file import Shape

Pair = tuple[paddle.Tensor, paddle.Tensor]  # These are a parameter and its gradient.


class _Kind(NamedTuple):
    """Factors of the same kind can be stacked and stepped together."""

    is_b: bool
    shape: Shape
    is_split: bool
    part: int = 0  # A step takes about ten copies of a stack, so a large one is cut into parts.


class _Direction(NamedTuple):
    """A kind's whitened momentum Z [factors, n, r], where n is the layer's input or output."""

    vectors: paddle.Tensor
    gram: paddle.Tensor  # This is the whole Zᵀ·Z.
    length: paddle.Tensor  # Each factor's equalized Z is to have columns of this length, as [factors, 1, 1].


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
        self._placements = {parameter.name: placement for placement, parameter in self._factors(model)}
        factors = [name for placement in self._placements.values() for name in placement.names]
        lacking = [
            f"{name}.{part}" for name in factors for part in WHITENING_PARTS if f"{name}.{part}" not in whitening
        ]
        if lacking:
            raise InputError(f"the whitening lacks {abbreviate(lacking)}")
        self._whitenings: dict[_Kind, tuple[list[str], Whitening]] = {}
        self.expect_first_step()

    def expect_first_step(self) -> None:
        """Each B that is zero at its next step takes the init's first step, if the init has one."""
        placements = self._placements.items()
        self._may_be_zero = {name for name, at in placements if f"{at.names[0]}.first_step" in self._stored}

    def _factors(self, model: nn.Layer) -> Sequence[tuple[Placement, paddle.Tensor]]:
        return factor_parameters(model)

    def _create_optimization_pass(self, parameters_and_grads: Sequence[Pair], param_group_idx: int = 0) -> Any:
        """Paddle calls this after clipping, with the parameters that this process owns."""
        others = [pair for pair in parameters_and_grads if pair[0].name not in self._placements]
        result = super()._create_optimization_pass(others, param_group_idx)
        if self._get_auxiliary_var("found_inf"):  # The float16 gradient overflowed, so the step is skipped.
            return result
        groups: dict[_Kind, list[Pair]] = {}
        entries: Counter[_Kind] = Counter()
        for parameter, gradient in parameters_and_grads:
            placement = self._placements.get(parameter.name)
            if gradient is not None and placement:
                kind = _Kind(placement.names[0].endswith("lora_B"), placement.shape, placement.axis is not None)
                groups.setdefault(kind._replace(part=entries[kind] // STEP_ENTRIES), []).append((parameter, gradient))
                entries[kind] += math.prod(parameter.shape)
        if groups:
            with full_precision():
                self._step_factors(groups)
        return result

    def _step_factors(self, groups: dict[_Kind, list[Pair]]) -> None:
        kinds = {kind: [parameter for parameter, _ in pairs] for kind, pairs in groups.items()}
        parameters = [parameter for own in kinds.values() for parameter in own]
        self._create_accumulators(paddle.base.framework.default_main_program().global_block(), parameters)
        directions = [self._direction(kind, pairs) for kind, pairs in groups.items()]
        # The small matrices of all kinds have one shape, so they are taken together.
        turns = equalizer(paddle.concat([own.gram for own in directions]))
        turns = turns * paddle.concat([own.length for own in directions])
        rate, own_turns = self.get_lr(), paddle.split(turns, [len(own.vectors) for own in directions])
        for (kind, own), direction, turn in zip(kinds.items(), directions, own_turns, strict=True):
            steps = self._whitening(kind, own).times(direction.vectors @ turn)
            for parameter, step in zip(own, _unstacked(_turned(steps, kind.is_b), own), strict=True):
                self._move(parameter, step, rate)

    def _direction(self, kind: _Kind, pairs: list[Pair]) -> _Direction:
        """It also updates the moments of these factors."""
        parameters, is_b = [parameter for parameter, _ in pairs], kind.is_b
        whitening = self._whitening(kind, parameters)
        first, second = (
            [self._get_accumulator_master(name, parameter) for parameter in parameters]
            for name in ("moment1", "moment2")
        )
        gradient = _stacked([gradient for _, gradient in pairs]).scale(1 - self._beta1)
        momentum = _stacked(first).scale(self._beta1).add_(gradient)
        ahead = momentum.scale(self._beta1).add_(gradient)  # This is Nesterov's look ahead.
        whitened = whitening.transposed_times(_turned(ahead, is_b))
        squares = _turned(whitened * whitened, is_b)
        history = _stacked(second).scale(self._beta2).add_(squares.scale(1 - self._beta2))
        for stack, moments in ((momentum, first), (history, second)):
            for new, moment in zip(_unstacked(stack, moments), moments, strict=True):
                paddle.assign(new, moment)
        own = [x.flatten(1) for x in (paddle.matmul(whitened, whitened, True), *map(entry_sums, (squares, history)))]
        gram, now, usual = paddle.split(whitening.total(paddle.concat(own, axis=1)), [-1, 1, 1], axis=1)

        # Equalizing forgets the gradient's size. This restores its size relative to recent ones, so that the steps
        # of an expert die away once no token reaches it.
        rows, lora_rank = kind.shape[is_b], whitened.shape[2]
        now, usual = now / (rows * lora_rank), usual / (rows * lora_rank) / self._filled_share(parameters)
        length = now.sqrt() / (usual.sqrt() + self._epsilon) * math.sqrt(rows)
        return _Direction(whitened, gram.reshape([-1, lora_rank, lora_rank]), length.unsqueeze(-1))

    def _filled_share(self, parameters: list[paddle.Tensor]) -> float | paddle.Tensor:
        """Adam's 1 − β₂ᵗ for each factor, after which t goes up by one. Paddle keeps these powers on the host."""
        powers = [self._get_accumulator_master("beta2_pow_acc", parameter) for parameter in parameters]
        shares = [1 - float(power) for power in powers]
        for power in powers:
            power.scale_(self._beta2)
        if len(set(shares)) == 1:
            return shares[0]
        counts = [math.prod(parameter.shape[:-2]) for parameter in parameters]  # Some have had no gradient at times.
        return paddle.to_tensor(np.repeat(shares, counts)[:, None], "float32")

    def _move(self, parameter: paddle.Tensor, step: paddle.Tensor, rate: float) -> None:
        rate *= parameter.optimize_attr["learning_rate"]  # LoRA+ sets this.
        value = self._master_weights.get(parameter.name, parameter)  # A 16-bit factor has a float32 master.
        if rate and parameter.name in self._may_be_zero:  # A warm-up starts at a rate of 0.
            self._may_be_zero.remove(parameter.name)
            step = self._first_step(self._placements[parameter.name], value, step)
        if self._weight_decay:
            value.scale_(1 - rate * self._weight_decay)
        value.subtract_(step.scale(rate))
        if value is not parameter:
            paddle.assign(value.astype(parameter.dtype), parameter)

    def _first_step(self, placement: Placement, value: paddle.Tensor, step: paddle.Tensor) -> paddle.Tensor:
        """A B that is still zero takes its step from the init's sample, which is less noisy than one batch."""
        stored = paddle.to_tensor(np.array(placement.take_from(lambda name: self._stored[f"{name}.first_step"])))
        is_zero, has_none = (x.abs().amax([-2, -1], keepdim=True) <= 0 for x in (value, stored))
        return paddle.where(is_zero & ~has_none, stored, step)  # An expert that had no tokens has none.

    def _whitening(self, kind: _Kind, parameters: list[paddle.Tensor]) -> Whitening:
        """The rows of these factors' whitenings that this process holds. They stay on the device between steps."""
        key = [parameter.name for parameter in parameters]
        if kind not in self._whitenings or self._whitenings[kind][0] != key:
            placements = [self._placements[name] for name in key]
            rows = [(name, placement.held(kind.is_b)) for placement in placements for name in placement.names]
            scale, directions = (
                paddle.to_tensor(np.stack([self._stored[f"{name}.{part}"][held] for name, held in rows]))
                for part in WHITENING_PARTS
            )
            over_shards = partial(self._layout.sum_over_stage, shards=True, replicas=False)
            self._whitenings[kind] = key, Whitening(scale, directions, over_shards if kind.is_split else unsplit)
        return self._whitenings[kind][1]


def _turned(stack: paddle.Tensor, is_b: bool) -> paddle.Tensor:
    """B is stored as [r, out], and is whitened as [out, r]."""
    return stack.mT.contiguous() if is_b else stack


def _stacked(tensors: list[paddle.Tensor]) -> paddle.Tensor:
    return end_to_end(tensors).astype("float32")


def _unstacked(stack: paddle.Tensor, like: list[paddle.Tensor]) -> list[paddle.Tensor]:
    return [part.reshape(tensor.shape) for part, tensor in zip(parts_of(stack, like), like, strict=True)]
