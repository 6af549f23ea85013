"""The rollout engines of a run. Each data replica has one, on its first process."""

from loraga.adapter.files import Init
from loraga.adapter.layers import applied_init
from loraga.adapter.live import keep_base_under, keeps_base
from loraga.adapter.merged import adapter_updates
from loraga.job.run import Run
from loraga.parallel.layout import Layout
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import RefittedEngine


def holds_engine(layout: Layout) -> bool:
    return layout.stage == 0 and layout.tp_rank == 0


def local_engine(run: Run) -> LocalEngine:
    """It shares this process's base weights, except those that the init has offset or is going to."""
    request, init = run.plan.request, applied_init(run.model)
    if init is None and request.config.init_path is not None:
        init = Init.load(request.config.init_path)  # Its method need not be the one in the config.
    method = (init or request).spec.method
    is_kept = keeps_base(run.model, method, keep_base_under(run.args, request.config.keep_base))
    is_offset = method == "lora_ga" and not is_kept
    return LocalEngine(run.plan.engine_model(), run.model, run.plan.model.targets if is_offset else ())


def refit(run: Run, engine: RefittedEngine | None) -> None:
    """Give this process's engine, if it has one, the present adapter. Call it on every rank."""
    updates = {module: pair for module, pair in adapter_updates(run.model) if engine}
    with run.layout.all_or_raise():
        if engine:
            engine.refit(updates)
