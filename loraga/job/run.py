"""Brings a plan to life in one process: fleet, the model and the rollout engine."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import paddle
from filelock import FileLock, Timeout
from paddlenlp.trainer import TrainingArguments, set_seed

from loraga.adapter.files import Adapter, Init
from loraga.adapter.layers import applied_init
from loraga.adapter.live import add_frozen_adapter, apply, give_rows, keep_base_under, keeps_base
from loraga.adapter.merged import adapter_disabled, adapter_updates, whole_rows
from loraga.adapter.token_rows import TokenRows, starting_rows
from loraga.compat.distributed import setup_distributed
from loraga.compat.imports import muted
from loraga.compat.stores import visit_job_store
from loraga.config.schema import ReferencePolicy, TrainerKeys
from loraga.errors import InputError
from loraga.estimate.setup import Phases
from loraga.job.loading import load_planned_model
from loraga.job.plan import Plan
from loraga.model.build import using_adapter
from loraga.model.linear import MAIN
from loraga.parallel.batches import Packer
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Passes
from loraga.rollout.engine import LocalEngine
from loraga.rollout.interface import RefittedEngine
from loraga.storage import clear_leftovers, writing

_START = "start"  # This names the frozen copy of the adapter that a run goes on from.
_RESULTS = r"init|adapter|shared-\w+|checkpoint-\d+|replacement-\d+|(metrics|held_out|predictions)\.jsonl|\w+\.png"


@contextmanager
def started(plan: Plan) -> Iterator["Run"]:
    """Start fleet, claim `output_dir` and load the model."""
    plan.announce()
    setup_distributed()
    paddle.set_device(plan.model.device)
    with muted(not plan.config.verbose):
        args = _training_arguments(plan)
    set_seed(plan.config.seed)  # A user's reward may draw from the global generators.
    layout = Layout.current()
    if layout.is_first and layout.world_size > 1:
        visit_job_store()
    with ExitStack() as stack:
        with layout.all_or_raise():
            if layout.is_first:
                stack.enter_context(_claimed(plan.output_dir))
        layout.require_shared(plan.output_dir)
        yield Run(plan, args, layout)
        layout.gather(None)  # Rank 0 hosts the store, so it leaves last.


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=5)
        except Timeout:
            raise InputError(f"another run is writing to {folder}. Wait for it, or use another output_dir.") from None
    try:
        clear_leftovers(folder, _RESULTS)
        yield
    finally:
        lock.release()


def _training_arguments(plan: Plan) -> TrainingArguments:
    """Making them starts fleet. `LoRAGATrainer` and the loggers of `report_to` read them too."""
    config, degrees = plan.config, plan.model.degrees
    micro_batches = config.gradient_accumulation_steps
    if degrees.virtual > 1:  # The interleaved schedule needs a multiple of the stages. A step's rows stay the same.
        micro_batches += -micro_batches % degrees.pp
    values = {key: getattr(config, key) for key in TrainerKeys.model_fields}
    if config.learning_rate == "auto":  # It has not been measured yet.
        del values["learning_rate"]
    values |= {
        "output_dir": str(plan.output_dir),
        "overwrite_output_dir": config.overwrite_output_dir,
        "device": plan.model.device,
        "disable_tqdm": config.disable_tqdm,
        "report_to": "none",
        "gradient_accumulation_steps": micro_batches,
        "evaluation_strategy": config.interval,
        "bf16": plan.model.amp_dtype == "bfloat16",
        "fp16": plan.model.amp_dtype == "float16",
        "fp16_opt_level": config.fp16_opt_level if plan.model.amp_dtype else "O1",
        "pipeline_parallel_degree": degrees.pp,
        "tensor_parallel_degree": degrees.tp,
        "sequence_parallel": config.sequence_parallel and degrees.tp > 1,
        "sharding": (config.sharding or "stage1") if degrees.sharding > 1 else "",
        "sharding_parallel_degree": degrees.sharding,
        "use_expert_parallel": degrees.spread_experts,
        # Positions travel between stages with the activations, and their count need not divide by TP.
        "pipeline_parallel_config": "disable_partial_send_recv",
    }
    return TrainingArguments(**values)


class Run:
    """This process's part of the model, ready for its init."""

    def __init__(self, plan: Plan, args: TrainingArguments, layout: Layout) -> None:
        self.plan, self.args, self.layout = plan, args, layout
        self.phases = Phases()
        with self.phases.measure("load"):
            with layout.all_or_raise():
                base = plan.convert_model()
            self.model = load_planned_model(plan.model, base, plan.request.spec, layout)
        self.decoder = self.model.model
        self.packer = Packer(layout, self.decoder.builder.token_shards, self.model.sharing)
        self.passes = Passes(self.decoder, layout, self.autocast)

    def start_rows(self, ids: Collection[int] = (), inherited: TokenRows | None = None) -> None:
        """Give the adapter rows of the embedding and the head: for new tokens, these `ids`, and those `inherited`."""
        with self.layout.all_or_raise():
            rows = starting_rows(self.model.base, self.plan.encoder.tokenizer, ids, inherited)
            give_rows(self.model, rows)
            if not self.plan.start:  # A new token that takes a spare row doesn't start as the base has that row.
                give_rows(self.model, rows, _START)

    @property
    def new_token_ids(self) -> set[int]:
        """The tokens that have got their rows in this run, and not from the adapter that it goes on from."""
        inherited = self.plan.inherited_rows
        return set(self.decoder.token_ids.get(MAIN, ())).difference(inherited.ids if inherited else ())

    def autocast(self) -> AbstractContextManager[object]:
        """The run's mixed precision, with the operators in 16 bits that PaddleNLP's `Trainer` would choose."""
        config, dtype = self.plan.config, self.plan.model.amp_dtype
        if dtype is None:
            return nullcontext()
        in_16_bits = {"lookup_table", "lookup_table_v2"} if config.fp16_opt_level == "O2" else set()
        in_16_bits.update(config.amp_custom_white_list or ())
        in_32_bits = {"reduce_sum", "c_softmax_with_cross_entropy", *(config.amp_custom_black_list or ())}
        return paddle.amp.auto_cast(True, in_16_bits, in_32_bits, config.fp16_opt_level, dtype)

    def start_from(self, init: Init) -> None:
        """Apply an init that is known to fit."""
        init = self.plan.request.with_base_digest(init)
        apply(self.model, init, keep_base_under(self.args, self.plan.request.config.keep_base), self.layout)

    def keep_start(self, adapter: Adapter) -> None:
        """Hold the adapter that the run goes on from as a second one on the same weights, for `as_start`."""
        with self.layout.all_or_raise():
            rows = starting_rows(self.model.base, self.plan.encoder.tokenizer, (), adapter.rows)
            add_frozen_adapter(self.decoder, replace(adapter, rows=rows), _START)

    def as_start(self) -> AbstractContextManager[None]:
        """In this block the decoder is what the run went on from: `init_adapter_path`, or else the base model."""
        return using_adapter(self.decoder, _START)

    def as_reference(self, policy: ReferencePolicy) -> AbstractContextManager[None]:
        return adapter_disabled(self.model) if policy == "base" and self.plan.start else self.as_start()


def holds_engine(layout: Layout) -> bool:
    """Each data replica has one engine, on its first process."""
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
    rows = whole_rows(run.model)
    with run.layout.all_or_raise():
        if engine:
            engine.refit(updates, rows)
