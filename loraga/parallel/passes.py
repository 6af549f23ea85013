"""Runs micro-batches through a model: directly, or through fleet's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count, groupby
from typing import Any, TypeVar

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel

from loraga.compat.layers import frozen_pipeline_overrides, full_precision, needing_gradient
from loraga.compat.patching import overridden
from loraga.data.batches.packing import NO_ROW, PADDING
from loraga.data.batches.rows import IGNORE

Batch = dict[str, Any]  # It holds the model's keyword arguments, and "labels".
Loss = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]  # It maps the output and the labels to a scalar.
T = TypeVar("T")


def is_pipeline(model: nn.Layer) -> bool:
    return isinstance(model, PipelineLayer)


def call_without_labels(model: nn.Layer, batch: Batch) -> paddle.Tensor:
    output = model(**{key: value for key, value in batch.items() if key != "labels"})
    return output if isinstance(output, paddle.Tensor) else output[0]


class Passes:
    """Forward or forward-and-backward passes that need no optimizer.

    Gradients accumulate as the sum over the micro-batches. Replicas exchange nothing.
    """

    def __init__(
        self,
        model: nn.Layer,
        autocast: Callable[[], AbstractContextManager[object]],
        schedule: PipelineParallel | None = None,
        *,
        forward: Callable[[Batch], paddle.Tensor] | None = None,
    ) -> None:
        """`schedule` is fleet's wrapper of a pipeline `model`, if one exists already. `forward` runs any other."""
        self._forward = forward or partial(call_without_labels, model)
        self._model = model
        self._autocast = autocast
        if is_pipeline(model):
            self._schedule: PipelineParallel = fleet.distributed_model(model) if schedule is None else schedule

    def run(
        self, batches: Sequence[Batch], loss: Loss, *, backward: bool, tick: Callable[[], Any] = lambda: None
    ) -> None:
        """`loss` is called on the last stage. `tick` is called for each batch on the first."""
        with paddle.set_grad_enabled(backward):
            if is_pipeline(self._model):
                # The stages agree on shapes once for each run of the schedule.
                for _, alike in groupby(sorted(batches, key=_shapes), key=_shapes):
                    self._run_schedule(list(alike), loss, backward, tick)
                return
            for batch in batches:
                with self._autocast():
                    value = loss(self._forward(batch), batch.get("labels"))
                if backward:
                    needing_gradient(value).backward()
                tick()

    def run_around(
        self, first: list[Batch], between: Callable[[], T], second: list[Batch], loss: Loss, tick: Callable[[], Any]
    ) -> T:
        """The backward passes of `first`, then `between`, then those of `second`. Returns what `between` gave.

        Where it can, a pipeline keeps running meanwhile, and each stage calls `between` when it gets there.
        """
        batches = first + second
        in_order = is_pipeline(self._model) and self._model.get_num_virtual_stages() == 1
        if not (in_order and first and all(_shapes(batch) == _shapes(first[0]) for batch in batches)):
            self.run(first, loss, backward=True, tick=tick)
            result = between()
            self.run(second, loss, backward=True, tick=tick)
            return result

        backward_step, done, results = self._schedule._backward_step, count(1), []

        def counted_step(*args: Any, **kwargs: Any) -> Any:
            gradient = backward_step(*args, **kwargs)
            if next(done) == len(first):
                with full_precision():
                    results.append(between())
            return gradient

        with overridden(self._schedule, _backward_step=counted_step):
            self.run(batches, loss, backward=True, tick=tick)
        return results[0]

    def _run_schedule(self, batches: list[Batch], loss: Loss, backward: bool, tick: Callable[[], Any]) -> None:
        schedule, real = self._schedule, len(batches)
        if self._model.get_num_virtual_stages() > 1:
            # Interleaved schedules take a multiple of the stage count, and the main one at least two.
            stages = schedule.num_stages
            least = stages if schedule.accumulate_steps < 2 * stages else 2 * stages
            blank = batches[0] | {"labels": paddle.full_like(batches[0]["labels"], IGNORE)}
            # If the rows are packed, padding costs nothing and reaches no expert.
            if "position_ids" in blank and blank["position_ids"].ndim == 1:
                fills = {"position_ids": PADDING, "label_rows": NO_ROW}
                blank |= {key: paddle.full_like(blank[key], fill) for key, fill in fills.items() if key in blank}
            batches = batches + [blank] * (max(least, real + -real % stages) - real)

        def feed() -> Iterator[Any]:
            for index, batch in enumerate(batches):
                if index < real:
                    tick()
                yield stage_inputs(self._model, batch)

        def summed(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
            return loss(output, labels) * len(batches)  # the schedule averages

        with _scheduled(schedule, len(batches), summed), self._autocast():
            if backward:
                schedule.forward_backward_pipeline(feed(), None)
            else:
                schedule.eval_batch(feed(), compute_loss=True)


def stage_inputs(pipe: PipelineLayer, batch: Batch) -> Sequence[Any]:
    """What the first stage and the last stage each take from `batch`."""
    if hasattr(pipe, "_prepare_pipeline_inputs_func"):
        return pipe._prepare_pipeline_inputs_func(dict(batch))  # it pops the keys
    return tuple(batch.get(key) for key in ("input_ids", "attention_mask", "position_ids", "alibi")), batch["labels"]


def _shapes(batch: Batch) -> list[tuple[str, list[int]]]:
    return [(key, list(value.shape)) for key, value in sorted(batch.items()) if isinstance(value, paddle.Tensor)]


@contextmanager
def _scheduled(schedule: PipelineParallel, steps: int, loss: Loss) -> Iterator[None]:
    """Set fleet's wrapper up for `steps` micro-batches of a new shape, and restore it afterwards."""
    pipe = schedule._layers
    schedule._p2p_helper.clear_meta_cache()
    schedule.set_virtual_pipeline_rank(0)
    with (
        overridden(schedule, accumulate_steps=steps, _delay_scale_loss=False),
        overridden(pipe, _loss_fn=[loss], **frozen_pipeline_overrides(pipe)),
    ):
        schedule._init_user_hooks()  # it counts the steps that it expects
        yield
    schedule._init_user_hooks()
    schedule._p2p_helper.clear_meta_cache()
