"""What the optimizer needs from the sample, once the init is applied: its whitening and its learning rate."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loraga import console
from loraga.adapter.files import Tensors
from loraga.adapter.layers import applied_init
from loraga.config.rates import AutoRate
from loraga.data.batches.rows import Sample
from loraga.estimate.record import store_rate
from loraga.estimate.steps import measure_whitening
from loraga.job.estimate import AnswerObjective, measuring
from loraga.job.run import Run
from loraga.job.trial import measure_step
from loraga.report.summary import describe_rate


@dataclass(frozen=True)
class Tuning:
    learning_rate: float
    auto_rate: dict[str, Any] | None = None  # If the rate was measured, this is the record of how.
    whitening: Tensors | None = None  # Only the whitened optimizer has one. It covers this process's modules.


def tune(run: Run, draw: Callable[[], Sample]) -> Tuning:
    """`draw` gives the rows to measure on, and is called only if they are needed. Call this on every rank."""
    config, init = run.plan.config, applied_init(run.model)
    assert init is not None
    whitening = init.whitening if config.optim == "whitened" else None
    lacks_whitening = config.optim == "whitened" and whitening is None
    if config.learning_rate != "auto" and not lacks_whitening:
        return Tuning(config.learning_rate, None, whitening)

    sample, objective = draw(), AnswerObjective(run)
    with measuring(run) as setup:
        if lacks_whitening:
            whitening = measure_whitening(setup, sample, objective, config.seed)
        if config.learning_rate != "auto":
            return Tuning(config.learning_rate, None, whitening)
        effect = measure_step(setup, objective, sample, whitening)
    rate = AutoRate(config.optim, effect, run.plan.run_size, init.spec.method)
    console.say(describe_rate(rate.record(), init))
    with run.layout.all_or_raise():
        if run.layout.is_first and init.path == Path(run.args.output_dir) / "init":
            store_rate(init, rate.record())
    return Tuning(rate.value, rate.record(), whitening)
