"""What the optimizers need in order to behave the same in every layout."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from loraga.adapter.files import WHITENING_PARTS, Tensors
from loraga.parallel.layout import Layout
from loraga.parallel.placement import Placement, is_expert_local
from trainer.divergence import DivergenceError

_MOMENTS = ("moment1", "moment2")
_POWERS = ("beta1_pow_acc", "beta2_pow_acc")


class GlobalNormClip(paddle.nn.clip.ClipGradBase):
    """Clips by the norm of the whole model's gradient, and keeps that norm, which fleet's own does not."""

    def __init__(
        self, threshold: float, layout: Layout, critic: Iterable[paddle.Tensor], *, may_overflow: bool
    ) -> None:
        """The parameters of a `critic` are clipped by a norm of their own, which is not kept.

        Each rank of a sharding group is given only the gradients that it owns. With `may_overflow`, a gradient that
        isn't finite is left to the loss scaler, which skips the step, and the norm is None.
        """
        super().__init__()
        self.norm: float | None = None
        self._critic = {parameter.name for parameter in critic}
        self._threshold, self._may_overflow = threshold, may_overflow
        self._layout = layout
        self._is_first_copy = layout.dp_rank == 0

    @paddle.no_grad()
    def _dygraph_clip(
        self, params_grads: list[tuple[paddle.Tensor, paddle.Tensor]]
    ) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
        present = [(parameter, gradient) for parameter, gradient in params_grads if gradient is not None]
        squares: tuple[list[paddle.Tensor], ...] = ([], [])
        for parameter, gradient in present:
            is_counted = self._is_first_copy or is_expert_local(parameter)
            if is_counted and (parameter.is_distributed or self._layout.tp_rank == 0):
                squares[parameter.name in self._critic].append((gradient * gradient).sum())
        local = [float(paddle.stack(part).astype("float64").sum()) if part else 0.0 for part in squares]
        norms = [math.sqrt(total) for total in self._layout.sum_over_world(local)]
        self.norm = norms[0]
        if not math.isfinite(sum(norms)):
            if self._may_overflow:
                self.norm = None
                return params_grads
            raise DivergenceError("the gradient is NaN or infinite")
        if not 0 < self._threshold < max(norms):
            return params_grads
        scales = [self._threshold / max(norm, self._threshold) for norm in norms]
        return [(parameter, gradient * scales[parameter.name in self._critic]) for parameter, gradient in present]


@paddle.no_grad()
def settle_expert_gradients(parameters: list[tuple[Placement, paddle.Tensor]], layout: Layout) -> None:
    """Prepare the gradients for the replicas' average. An expert that no token reached has none."""
    for placement, parameter in parameters:
        if parameter._grad_ivar() is None:  # AdamW would skip it on some replicas or steps, and not on others.
            parameter.grad = paddle.zeros_like(parameter)
        elif placement.expert_local:  # It already holds every replica's part, and is left out of the average.
            parameter._grad_ivar().scale_(1 / layout.replicas)


def whitening_pieces(
    whitening: Tensors, factors: list[tuple[Placement, paddle.Tensor]], layout: Layout
) -> list[tuple[Placement, np.ndarray]]:
    """This process's part of the whitening, which a checkpoint holds so that it resumes without `init/`."""
    own = [placement.name for placement, _ in factors if layout.has_first_copy(placement)]
    names = [f"{name}.{part}" for name in own for part in (*WHITENING_PARTS, "first_step")]
    return [(Placement(name, whitening[name].shape), whitening[name]) for name in names if name in whitening]


class AdamState:
    """The optimizer's state under the factors' single-model names. Paddle's own names shift with the layout."""

    def __init__(
        self, adam: Optimizer, wrapped: Optimizer, parameters: list[tuple[Placement, paddle.Tensor]], layout: Layout
    ) -> None:
        """`wrapped` is `adam` inside fleet's wrappers, which know each parameter's owner under sharding."""
        self._adam = adam
        owners = getattr(wrapped, "_param2rank", None)
        self._owned = [
            (placement, parameter)
            for placement, parameter in parameters
            if owners is None or owners[parameter.name] == layout.sharding_rank
        ]
        self._is_first_copy = layout.dp_rank == 0 and (owners is not None or layout.sharding_rank == 0)

    def _accumulators(self) -> Iterator[tuple[Placement, paddle.Tensor]]:
        block = paddle.base.framework.default_main_program().global_block()
        if self._adam.helper is None:  # it is made in the first step
            self._adam.helper = paddle.base.layer_helper.LayerHelper(type(self._adam).__name__)
        self._adam._create_accumulators(block, [parameter for _, parameter in self._owned])
        for placement, parameter in self._owned:
            for kind in (*_MOMENTS, *_POWERS):
                split = (placement.shape, placement.axis, placement.indices) if kind in _MOMENTS else ((1,), None, None)
                yield (
                    Placement(f"{placement.name}.{kind}", *split, placement.expert_local),
                    self._adam._get_accumulator(kind, parameter),
                )

    def pieces(self) -> list[tuple[Placement, np.ndarray]]:
        return [
            (placement, tensor.numpy())
            for placement, tensor in self._accumulators()
            if self._is_first_copy or placement.expert_local
        ]

    def reset(self) -> None:
        """Return to the state before the first step."""
        starts = {"beta1_pow_acc": self._adam._beta1, "beta2_pow_acc": self._adam._beta2}
        for placement, tensor in self._accumulators():
            tensor.set_value(np.full(tensor.shape, starts.get(placement.name.rpartition(".")[2], 0), np.float32))

    def restore(self, whole: Tensors) -> None:
        for placement, tensor in self._accumulators():
            tensor.set_value(np.array(placement.take(whole[placement.name])))
