"""Loads this process's part of a model, for the commands and for `loraga.load_model` alike."""

from collections.abc import Sequence

from loraga.adapter.files import Spec
from loraga.adapter.model import AdaptedModel
from loraga.base.checkpoint import Checkpoint
from loraga.job.model_plan import ModelPlan
from loraga.model.build import build_decoder, load_weights
from loraga.model.builder import Options
from loraga.model.decoder import Decoder
from loraga.model.fused import Kernel
from loraga.model.fused_check import SHORT_ROWS, Verdict, check_kernels, usable_kernels
from loraga.parallel.layout import Layout


def load_planned_model(plan: ModelPlan, base: Checkpoint, spec: Spec, layout: Layout) -> AdaptedModel:
    """The decoder with `base`'s weights, and an adapter whose factors are still zeros. Call it on every rank."""
    return AdaptedModel(load_decoder(plan, base, layout), base, spec, plan.targets, plan.config)


def load_decoder(plan: ModelPlan, base: Checkpoint, layout: Layout) -> Decoder:
    """Call it on every rank."""
    config = plan.config
    with layout.all_or_raise():
        verdicts = kernel_verdicts(plan)
    options = Options(
        dtype=plan.weight_dtype,
        fusion=plan.fusion,
        virtual_stages=plan.degrees.virtual,
        sequence_parallel=config.sequence_parallel and layout.tp_degree > 1,
        spread_experts=plan.degrees.spread_experts,
        recompute=config.recompute,
        amp_dtype=plan.amp_dtype,
        kernels=usable_kernels(verdicts, "this run"),
        quantized=base.schemes,
    )
    decoder = build_decoder(plan.architecture, layout, options)
    with layout.all_or_raise():
        load_weights(decoder, base, hide_progress=config.disable_tqdm)
    return decoder


def kernel_verdicts(plan: ModelPlan, rows: Sequence[int] = SHORT_ROWS) -> dict[Kernel, Verdict]:
    if plan.amp_dtype is None:
        return {}
    attention = plan.config.use_flash_attention is not False
    return check_kernels(plan.architecture, plan.amp_dtype, plan.weight_dtype, attention=attention, rows=rows)
