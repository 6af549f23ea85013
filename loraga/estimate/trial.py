"""Measures what one step of the run's optimizer does to the model's outputs. The factors are never changed."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import paddle

from loraga.adapter.files import WHITENING_PARTS, Tensors
from loraga.adapter.layers import update_added
from loraga.config.rates import Effect
from loraga.data.batches.prefixes import without_instructions
from loraga.data.batches.rows import Sample
from loraga.errors import InputError
from loraga.estimate.accumulate import accumulate
from loraga.estimate.gradients import FactorGradient, ThinSums
from loraga.estimate.setup import Setup
from loraga.factors.whitening import Whitening, equalized
from loraga.objective import Objective
from loraga.parallel.placement import FACTORS, Target, find_targets

# The step comes from the sample's first rows, and is measured on its last ones. A few labels react several times
# as strongly as the rest, so short answers need more rows than long ones.
_STEP_LABELS, _PROBE_LABELS = 48, 96
_FEWEST_ROWS, _MOST_ROWS = 4, 16
# A change of this size stands clear of 16-bit rounding, and is still in proportion to the step.
_LOW, _AIM, _HIGH = 0.04, 0.1, 0.25
_FIRST_RATE, _FIRST_SQUARED_RATE = 1e-3, 3e-5  # The search for such a change starts here.
_ATTEMPTS = 8

ByTarget = dict[str, paddle.Tensor]  # Each is this process's part of a factor, as [modules, n, r] for both A and B.


def measure_step(
    setup: Setup,
    sample: Sample,
    objective_on: Callable[[Sample], Objective],
    whitening: Tensors | None,
    lora_plus_scale: float,
    *,
    also_bare: bool,
) -> Effect:
    """The step is the whitened optimizer's if there is a `whitening`, and otherwise AdamW's. Call it on every rank.

    A step of size η changes A·B by η·(A·ΔB + ΔA·B) + η²·ΔA·ΔB. The two terms are measured one after the other.
    With `also_bare`, the first is measured once more, without the instructions that most rows start with.
    """
    targets = find_targets(setup.model)
    a = {target.name: _stacked(target.layer.lora_A) for target in targets}
    b = {target.name: _stacked(target.layer.lora_B).mT.contiguous() for target in targets}
    step = partial(_step, setup, objective_on(_first_rows(sample, _STEP_LABELS)), whitening)
    step_b = {name: lora_plus_scale * direction for name, direction in step(1, a).items()}
    # A has no gradient while B is zero. The whitened optimizer's B may start so small that one step outgrows it.
    moved = 1e-6 if whitening is None else _FIRST_RATE
    step_a = step(0, {name: b[name] + moved * step_b[name] for name in b})

    outputs = _Outputs(setup, sample, targets)
    left = {name: paddle.concat([a[name], step_a[name]], axis=2) for name in a}
    right = {name: paddle.concat([step_b[name], b[name]], axis=2) for name in a}
    linear = _change_per_unit(partial(outputs.change, left, right), _FIRST_RATE)
    product = _change_per_unit(partial(outputs.change, step_a, step_b), _FIRST_SQUARED_RATE)
    bare_linear = _bare_linear(setup, sample, targets, left, right) if also_bare else None
    return _checked(Effect(linear, product, bare_linear=bare_linear))


def measure_first_step(setup: Setup, sample: Sample, whitening: Tensors, lora_plus_scale: float) -> Effect:
    """That of the step which the whitened init has taken from all of `sample`. Call it on every rank.

    It needs no backward pass, and varies less with the rows than a step from a few of them does.
    """
    targets, a, step_b = find_targets(setup.model), {}, {}
    for target in targets:
        whole = paddle.to_tensor(np.stack([whitening[f"{name}.lora_B.first_step"].T for name in target.modules]))
        a[target.name] = _stacked(target.layer.lora_A)
        step_b[target.name] = -lora_plus_scale * ThinSums.of(target, setup).local(whole, 1)

    linear = _change_per_unit(partial(_Outputs(setup, sample, targets).change, a, step_b), _FIRST_RATE)
    bare_linear = _bare_linear(setup, sample, targets, a, step_b)
    return _checked(Effect(linear, 0.0, is_from_whole_sample=True, bare_linear=bare_linear))


def _bare_linear(setup: Setup, sample: Sample, targets: list[Target], left: ByTarget, right: ByTarget) -> float | None:
    """The effect of left·rightᵀ on the rows without the instructions that most of them start with, if there are any."""
    bare = without_instructions(sample)
    return _change_per_unit(partial(_Outputs(setup, bare, targets).change, left, right), _FIRST_RATE) if bare else None


def _checked(effect: Effect) -> Effect:
    slopes = [slope for slope in (effect.linear, effect.bare_linear) if slope is not None]
    if not all(slopes) or not math.isfinite(sum(slopes) + effect.product):
        raise InputError("learning_rate: auto found no finite effect of a trial step on the model. Give a number.")
    return effect


def _stacked(factor: paddle.Tensor) -> paddle.Tensor:
    return factor.detach().astype("float32").reshape([-1, *factor.shape[-2:]])


def _first_rows(sample: Sample, labels: int) -> Sample:
    """As many rows as it takes to hold this many labels, within the limits."""
    return sample.part(slice(min(max(sample.rows_holding(labels=labels), _FEWEST_ROWS), _MOST_ROWS)))


def _step(setup: Setup, objective: Objective, whitening: Tensors | None, axis: int, other: ByTarget) -> ByTarget:
    """The first step at rate 1 of the factor that lies along the weight's `axis`, given the `other` factor."""

    def start(target: Target) -> FactorGradient:
        return FactorGradient(ThinSums.of(target, setup), axis, other[target.name])

    steps = {}
    for target, collector in accumulate(setup, objective, start, hide_progress=True).collectors:
        gradient = collector.whole()
        gradient = gradient / gradient.abs().mean([1, 2], keepdim=True).clip(min=1e-30)
        if whitening is None:
            step = -gradient / (gradient.abs() + 1e-3)  # This is the sign, except where rounding would decide it.
        else:
            parts = (
                [whitening[f"{name}.{FACTORS[axis]}.{part}"] for name in target.modules] for part in WHITENING_PARTS
            )
            side = Whitening(*(paddle.to_tensor(np.stack(part)) for part in parts))
            step = -side.times(equalized(side.transposed_times(gradient)))
        steps[target.name] = collector.sums.local(step, axis)
    return steps


def _change_per_unit(change_at: Callable[[float], float], size: float) -> float:
    """The change divided by the step's size. The size is adjusted until the change lies from `_LOW` to `_HIGH`."""
    for _ in range(_ATTEMPTS):
        change = change_at(size)
        slope = change / size
        if not change or _LOW <= change <= _HIGH:
            break
        size *= _AIM / change if math.isfinite(change) else 1e-3
    return slope


class _Outputs:
    """The final hidden states of a sample's last rows, at the positions that have a label."""

    def __init__(self, setup: Setup, sample: Sample, targets: list[Target]) -> None:
        rows = _first_rows(sample.part(slice(None, None, -1)), _PROBE_LABELS)
        self._setup, self._targets, self._count = setup, targets, rows.label_count
        _, self._batches = setup.batcher.halves(rows, 0, separate=False)
        self._before = self._states()

    def change(self, left: ByTarget, right: ByTarget, size: float) -> float:
        """The mean of each state's relative change, when `size`·left·rightᵀ is added to every A·B."""
        with paddle.no_grad(), ExitStack() as stack:
            for target in self._targets:
                pair = left[target.name], size * right[target.name].mT
                stack.enter_context(update_added(target.layer, *(x if target.slots else x[0] for x in pair)))
            after = self._states()
        total = sum(
            float(np.sum(np.linalg.norm(new - old, axis=1) / np.linalg.norm(old, axis=1)))
            for new, old in zip(after, self._before, strict=True)
        )
        return self._setup.layout.sum_over_replicas([total])[0] / self._count

    def _states(self) -> list[np.ndarray]:
        return [state.astype("float32").numpy() for state in self._setup.passes.labelled_outputs(self._batches)]
