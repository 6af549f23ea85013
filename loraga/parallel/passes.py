"""Runs micro-batches through a model: directly, or through fleet's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count, groupby
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, PipelineParallel

from loraga.compat.layers import frozen_pipeline_overrides, full_precision, needing_gradient
from loraga.compat.patching import do_nothing, overridden
from loraga.data.batches.rows import IGNORE
from loraga.parallel.batches import MicroBatch
from loraga.parallel.layout import Layout

Loss = Callable[[paddle.Tensor, MicroBatch], paddle.Tensor]  # It maps the model's output to a scalar.
Tick = Callable[[], object]  # It is called for each micro-batch, to advance a progress bar.


class Pause(NamedTuple):
    """Something to do once the first `after` micro-batches have had their backward pass, and no others."""

    after: int
    action: Callable[[], None]


def is_pipeline(model: nn.Layer) -> bool:
    return isinstance(model, PipelineLayer)


def model_output(model: nn.Layer, batch: MicroBatch) -> paddle.Tensor:
    output = model(**batch.inputs)
    return output if isinstance(output, paddle.Tensor) else output[0]


class Passes:
    """Forward and backward passes in any layout, without an optimizer. Data replicas exchange nothing.

    Call its methods on every rank. Only the last stage of a pipeline calls the function that is given.
    """

    def __init__(
        self,
        model: nn.Layer,
        layout: Layout,
        autocast: Callable[[], AbstractContextManager[object]],
        call: Callable[[nn.Layer, MicroBatch], paddle.Tensor] = model_output,
    ) -> None:
        """`call` runs a model that is no pipeline."""
        self.layout = layout
        self._model, self._autocast, self._call = model, autocast, call

    def forward(
        self,
        batches: Sequence[MicroBatch],
        read: Callable[[paddle.Tensor, MicroBatch], object],
        tick: Tick = do_nothing,
    ) -> None:
        """Give each output to `read`. There is no dropout and no gradient."""

        def no_loss(output: paddle.Tensor, batch: MicroBatch) -> paddle.Tensor:
            read(output, batch)
            return paddle.zeros([])

        self._model.eval()
        with paddle.no_grad():
            self._run(batches, no_loss, tick)

    def labelled_outputs(self, batches: Sequence[MicroBatch]) -> list[paddle.Tensor]:
        """The outputs of each packed micro-batch at its labelled tokens. Only the last stage has any."""
        outputs = []

        def keep(output: paddle.Tensor, batch: MicroBatch) -> None:
            if len(labelled := np.flatnonzero(np.asarray(batch.labels) != IGNORE)):
                outputs.append(paddle.gather(output, paddle.to_tensor(labelled)))

        self.forward(batches, keep)
        return outputs

    def backward(
        self, batches: Sequence[MicroBatch], loss: Loss, tick: Tick = do_nothing, pause: Pause | None = None
    ) -> None:
        """Add the gradient of each micro-batch's loss."""
        with paddle.enable_grad():
            if pause is None:
                self._run(batches, loss, tick)
            elif pause.after and self._is_one_schedule(batches):
                with self._pausing(pause):
                    self._run(batches, loss, tick)
            else:
                self._run(batches[: pause.after], loss, tick)
                pause.action()
                self._run(batches[pause.after :], loss, tick)

    def _run(self, batches: Sequence[MicroBatch], loss: Loss, tick: Tick) -> None:
        if is_pipeline(self._model):
            # The stages agree on shapes once for each run of the schedule.
            for _, alike in groupby(sorted(batches, key=_shapes), key=_shapes):
                self._run_schedule(list(alike), loss, tick)
            return
        for batch in batches:
            with self._autocast():
                value = loss(self._call(self._model, batch), batch)
            if paddle.is_grad_enabled():
                needing_gradient(value).backward()
            tick()

    @cached_property
    def _schedule(self) -> PipelineParallel:
        return fleet.distributed_model(self._model)

    def _run_schedule(self, batches: list[MicroBatch], loss: Loss, tick: Tick) -> None:
        schedule, real = self._schedule, len(batches)
        if self._model.get_num_virtual_stages() > 1:
            # Interleaved schedules take a multiple of the stage count, and the main one at least twice that count.
            stages = schedule.num_stages
            least = stages if schedule.accumulate_steps < 2 * stages else 2 * stages
            batches = batches + [batches[0].as_filler()] * (max(least, real + -real % stages) - real)

        def feed() -> Iterator[Any]:
            for index, batch in enumerate(batches):
                if index < real:
                    tick()
                yield _stage_inputs(self._model, batch)

        arriving = iter(batches)  # Every schedule finishes its micro-batches in order.

        def last_stage_loss(output: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
            batch = next(arriving)
            if not batch.is_packed:  # A user's pipeline may have made other labels from the batch.
                batch = replace(batch, labels=labels)
            return loss(output, batch) * len(batches)  # The schedule averages.

        with _set_up(schedule, len(batches), last_stage_loss), self._autocast():
            if paddle.is_grad_enabled():
                schedule.forward_backward_pipeline(feed(), None)
            else:
                schedule.eval_batch(feed(), compute_loss=True)

    def _is_one_schedule(self, batches: Sequence[MicroBatch]) -> bool:
        """Whether a pipeline takes all `batches` in one run, in which each stage's backward passes come in order."""
        if not is_pipeline(self._model) or self._model.get_num_virtual_stages() > 1:
            return False
        return all(_shapes(batch) == _shapes(batches[0]) for batch in batches)

    def _pausing(self, pause: Pause) -> AbstractContextManager[None]:
        """Each stage pauses when it gets there, so the pipeline need not run empty."""
        backward_step, done = self._schedule._backward_step, count(1)

        def counted_step(*args: Any, **kwargs: Any) -> Any:
            gradient = backward_step(*args, **kwargs)
            if next(done) == pause.after:
                with full_precision():
                    pause.action()
            return gradient

        return overridden(self._schedule, _backward_step=counted_step)


def _stage_inputs(pipe: PipelineLayer, batch: MicroBatch) -> Sequence[Any]:
    """What the first stage and the last stage each take from `batch`."""
    if hasattr(pipe, "_prepare_pipeline_inputs_func"):
        return pipe._prepare_pipeline_inputs_func(batch.as_keywords())
    keys = ("input_ids", "attention_mask", "position_ids", "alibi")
    return tuple(batch.inputs.get(key) for key in keys), batch.labels


def _shapes(batch: MicroBatch) -> list[tuple[str, list[int]]]:
    values = sorted(batch.as_keywords().items())
    return [(key, list(value.shape)) for key, value in values if isinstance(value, paddle.Tensor | np.ndarray)]


@contextmanager
def _set_up(schedule: PipelineParallel, steps: int, loss: Callable[..., paddle.Tensor]) -> Iterator[None]:
    """Set fleet's wrapper up for `steps` micro-batches of a new shape, and restore it afterwards."""
    pipe = schedule._layers
    schedule._p2p_helper.clear_meta_cache()
    schedule.set_virtual_pipeline_rank(0)
    with (
        overridden(schedule, accumulate_steps=steps, _delay_scale_loss=False),
        overridden(pipe, _loss_fn=[loss], **frozen_pipeline_overrides(pipe)),
    ):
        schedule._init_user_hooks()  # It counts the steps that it expects.
        yield
    schedule._init_user_hooks()
    schedule._p2p_helper.clear_meta_cache()
