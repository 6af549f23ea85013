"""Brings a plan to life in one process: fleet, the model and the init."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import paddle
from filelock import FileLock, Timeout
from paddlenlp.trainer import TrainingArguments

from loraga.adapter.files import Init
from loraga.adapter.request import InitRequest
from loraga.compat.distributed import setup_distributed
from loraga.compat.patching import overridden
from loraga.compat.quiet import muted
from loraga.config.schema import TrainerKeys
from loraga.errors import InputError
from loraga.estimate.measure import Phases
from loraga.estimate.trainer import LoRAGATrainer
from loraga.job.plan import Plan
from loraga.model.build import add_lora, build_model, load_weights
from loraga.model.packed import PackedModel
from loraga.parallel.layout import Layout
from loraga.parallel.passes import Batch
from loraga.storage import writing

# On CPU, matrix products reach full speed at about 200 rows, and more tokens only cost memory.
_CPU_BATCH_TOKENS = 224


@contextmanager
def started(plan: Plan, **training_arguments: Any) -> Iterator["Run"]:
    """Start fleet, claim `output_dir` and load the model."""
    plan.announce()
    setup_distributed()
    paddle.set_device(plan.model.device)
    with muted(not plan.config.verbose):
        args = _training_arguments(plan, training_arguments)
    layout = Layout.current()
    layout.require_shared(plan.output_dir)
    with ExitStack() as stack:
        with layout.together():
            if layout.is_first:
                stack.enter_context(_claimed(plan.output_dir))
        yield Run(plan, args, layout)
        layout.gather(None)  # rank 0 hosts the store, so it leaves last


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock")
    with writing(folder / ".lock"):
        try:
            lock.acquire(timeout=5)
        except Timeout:
            raise InputError(f"another run is writing to {folder}. Wait for it, or use another output_dir.") from None
    try:
        yield
    finally:
        lock.release()


def _training_arguments(plan: Plan, extra: dict[str, Any]) -> TrainingArguments:
    config, degrees = plan.config, plan.model.degrees
    micro_batches = config.gradient_accumulation_steps
    if degrees.virtual > 1:  # the interleaved schedule needs a multiple of the stages; a step's rows stay the same
        micro_batches += -micro_batches % degrees.pp
    values = {key: getattr(config, key) for key in TrainerKeys.model_fields}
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
        "pipeline_parallel_degree": degrees.pp,
        "tensor_parallel_degree": degrees.tp,
        "sequence_parallel": config.sequence_parallel and degrees.tp > 1,
        "sharding": config.sharding or "stage1" if degrees.sharding > 1 else "",
        "sharding_parallel_degree": degrees.sharding,
        # Positions travel between stages with the activations, and their count need not divide by TP.
        "pipeline_parallel_config": "disable_partial_send_recv",
    }
    return TrainingArguments(**values | extra)


class Run:
    """This process's part of the model, ready for its init."""

    def __init__(self, plan: Plan, args: TrainingArguments, layout: Layout) -> None:
        self.plan, self.args, self.layout = plan, args, layout
        self.phases = Phases()
        config, model = plan.config, plan.model
        with self.phases.measure("load"):
            base = build_model(
                model.architecture,
                layout,
                dtype=model.weight_dtype,
                fuse_attention_qkv=model.fuse_qkv,
                fuse_attention_ffn=model.fuse_ffn,
                sequence_parallel=args.sequence_parallel,
                virtual_pp_degree=model.degrees.virtual,
                recompute=config.recompute,
            )
            flash = config.use_flash_attention and model.amp_dtype is not None
            self.packed = PackedModel(base, model.architecture, layout, flash=flash)
            self.model = add_lora(
                base,
                model.targets,
                r=config.lora_rank,
                lora_alpha=config.alpha,
                rslora=config.rslora,
                lora_dropout=config.lora_dropout,
                lora_plus_scale=config.lora_plus_scale,
            )
            with layout.together():
                load_weights(self.model, plan.checkpoint, hide_progress=config.disable_tqdm)
            # Fleet broadcasts every parameter when it wraps a model, so the factors need some value.
            for parameter in self.model.parameters():
                if not parameter._is_initialized():
                    parameter.initialize()

    def initialize(self, *, afresh: bool = False) -> Init:
        """Apply the stored init or, if there is none or `afresh` is set, estimate one."""
        trainer = _PackedLoRAGATrainer(self, afresh)
        with overridden(self.packed, activation_tokens=self.batch_tokens):
            return trainer.initialize()

    @property
    def batch_tokens(self) -> int:
        """The size of the estimate's micro-batches. A GPU must have room for a row of `max_length`."""
        return _CPU_BATCH_TOKENS if self.plan.model.device == "cpu" else self.plan.config.max_length


class KeepsFactorsInFloat32:
    """For a `Trainer`: O2 would cast the factors to 16 bits with the rest of the model."""

    def _decorate_exclude_layers(self, model: Any) -> list[Any]:
        return [layer for layer in model.sublayers() if "lora_A" in layer._parameters]


class _PackedLoRAGATrainer(KeepsFactorsInFloat32, LoRAGATrainer):
    """Takes the plan's sample and runs it packed."""

    def __init__(self, run: Run, afresh: bool) -> None:
        super().__init__(model=run.model, args=run.args, loraga_config=run.plan.request.config)
        self._run = run
        self._afresh = afresh
        self._phases = run.phases

    def _remind(self) -> None:
        """The commands' own checkpoints load anywhere."""

    def _request(self) -> InitRequest:
        return self._run.plan.request

    def _stored(self, request: InitRequest, folder: Path) -> Init | None:
        return None if self._afresh else super()._stored(request, folder)

    def _batches(self, part: slice) -> list[Batch]:
        plan = self._run.plan
        assert plan.request.sample is not None
        rows = plan.request.sample.rows[part]
        count = -(-sum(row.size for row in rows) // (self._run.batch_tokens * self._layout.replicas))
        return self._run.packed.batches(rows, count) if rows else []

    def _summed_loss(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> paddle.Tensor:
        return -self._run.packed.score(hidden, labels)[0].sum()
