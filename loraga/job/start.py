"""What a run measures before its first step: the init, and then the optimizer's whitening and learning rate."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from loraga import console
from loraga.adapter.files import Init, Tensors
from loraga.adapter.layers import applied_init
from loraga.adapter.records import MeasuredRate
from loraga.compat.patching import overridden
from loraga.config.rates import AutoRate
from loraga.data.batches.rows import Sample
from loraga.estimate.setup import OtherText, PackedBatches, Setup
from loraga.estimate.sizes import OTHER_LENGTH, OTHER_ROWS
from loraga.estimate.steps import measure_whitening, store_rate
from loraga.estimate.trainer import LoRAGATrainer
from loraga.estimate.trial import measure_first_step, measure_step
from loraga.job.own_text import write_own_text
from loraga.job.run import Run
from loraga.objective import CrossEntropy, Objective
from loraga.report.summary import describe_init, describe_rate


def initialize(
    run: Run, folder: Path, objective_on: Callable[[Sample], Objective] | None = None, *, afresh: bool = False
) -> None:
    """Apply the plan's init, making it first unless `folder` holds it. With `afresh`, a stored one is replaced.

    The gradient is that of the sample's cross-entropy, unless `objective_on` gives another loss.
    """
    # This Trainer never trains. It is the one that a user's script calls, and it stores the init in its output_dir.
    args = copy.copy(run.args)
    args.output_dir = str(folder)
    trainer = LoRAGATrainer(model=run.model, args=args)
    objective_on = objective_on or partial(CrossEntropy, run.decoder)
    with _measuring(run) as setup:
        init = trainer.initialize_from(run.plan.request, lambda: setup, objective_on, afresh=afresh)
    if init.path:  # Only an init that has just been made has had its estimate timed.
        console.say(describe_init(init) if "estimate" in run.phases else f"Reusing the init in {init.path}.")


@dataclass(frozen=True)
class Tuning:
    learning_rate: float
    auto_rate: MeasuredRate | None = None  # If the rate was measured, this is the record of how.
    whitening: Tensors | None = None  # Only the whitened optimizer has one. It covers this process's modules.


def tune(run: Run, folder: Path, draw: Callable[[], Sample]) -> Tuning:
    """Measure what the config leaves open, and note the rate in the init of `folder`. Call it on every rank.

    `draw` gives the rows to measure on, and is called only if they are needed.
    """
    config, init = run.plan.config, applied_init(run.model)
    assert init is not None
    whitening = init.whitening if config.optim == "whitened" else None
    lacks_whitening = config.optim == "whitened" and whitening is None
    weight = init.record.settings.keep_other_text if init.record else 0.0
    if whitening is not None and weight != config.keep_other_text:  # Only loraga_init_path can bring such an init.
        console.warn(f"the whitening in {init.path} was made with keep_other_text: {weight:g}, and stays as it is.")
    if config.learning_rate != "auto" and not lacks_whitening:
        return Tuning(config.learning_rate, None, whitening)

    sample, objective_on = draw(), partial(CrossEntropy, run.decoder)
    with _measuring(run) as setup:
        if lacks_whitening:
            whitening = measure_whitening(setup, objective_on(sample), config.seed)
        if config.learning_rate != "auto":
            return Tuning(config.learning_rate, None, whitening)
        size, scale = run.plan.run_size, config.lora_plus_scale
        digest = _whitened_digest(init) if whitening and not size.adjusts_policy else None
        if whitening and digest == sample.record()["digest"]:  # Its stored step says little about other rows.
            effect = measure_first_step(setup, sample, whitening, scale)
        else:
            effect = measure_step(setup, sample, objective_on, whitening, scale, also_bare=digest is not None)
    rate = MeasuredRate(**AutoRate(config.optim, effect, size).record())
    console.say(describe_rate(rate, init))
    with run.layout.all_or_raise():
        if run.layout.is_first and init.path == folder / "init":
            store_rate(folder / "init", rate, init.record)
    return Tuning(rate.value, rate, whitening)


def _whitened_digest(init: Init) -> str | None:
    """That of the sample which a whitened init was made from. An adapter that a run goes on from has none."""
    made_from = init.record.sample if init.record and init.spec.method == "whitened" else None
    return made_from.digest if made_from else None


@contextmanager
def _measuring(run: Run) -> Iterator[Setup]:
    config, amp_dtype = run.plan.config, run.plan.model.amp_dtype
    loss_scale = config.scale_loss if amp_dtype == "float16" else 1.0
    batcher = PackedBatches(run.model)
    other = OtherText(config.keep_other_text, partial(_on_own_text, run)) if config.keep_other_text else None
    with overridden(run.decoder, activation_tokens=batcher.tokens):
        dtype = amp_dtype or "float32"
        yield Setup(run.model, run.passes, batcher, dtype, loss_scale, run.phases, config.disable_tqdm, other)


def _on_own_text(run: Run) -> Objective:
    """These are other rows than those on which the drift is measured."""
    rows = write_own_text(run, OTHER_ROWS, OTHER_LENGTH, "whitening")
    return CrossEntropy(run.decoder, Sample(list(range(len(rows))), rows))
