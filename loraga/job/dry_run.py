"""Each stage's modules and each process's memory, from the model's config.json alone."""

import math
from dataclasses import dataclass

from loraga.config.schema import RunConfig
from loraga.console import byte_size
from loraga.estimate.sizes import Block, state_bytes
from loraga.job.plan import ModelPlan
from loraga.model.names import HEAD, expert_index, is_router, is_split_by_rows, layer_index


@dataclass(frozen=True)
class StageMemory:
    """The bytes in each process of one stage. Under expert parallelism, in those of its first replica."""

    layers: list[int]
    modules: list[str]
    weights: int
    exact: int
    sketch: int


def stage_memory(plan: ModelPlan) -> list[StageMemory]:
    model, degrees, config = plan.architecture, plan.degrees, plan.config
    shapes = model.shapes(fuse_qkv=plan.fuse_qkv, fuse_ffn=plan.fuse_ffn)
    vocabulary = math.prod(shapes[model.embedding]) // (1 if model.vocab_size % degrees.tp else degrees.tp)
    sketch_width = config.loraga_config().sketch_columns(config.lora_rank)
    held_experts = model.experts.count // (degrees.dp if degrees.spread_experts else 1) if model.experts else 1
    stages = []
    for stage, layers in enumerate(model.stage_layers(degrees.pp, degrees.virtual)):
        own = {name for name in shapes if layer_index(name) in layers and (expert_index(name) or 0) < held_experts}
        count = sum(math.prod(shapes[n]) // (1 if "layernorm" in n or is_router(n) else degrees.tp) for n in own)
        count += vocabulary * (stage == 0)
        if stage == degrees.pp - 1:  # a tied head is a copy, unless the embedding is here too
            count += model.hidden_size + vocabulary * (HEAD in shapes or stage > 0)
        modules = [name for name in plan.targets if f"{name}.weight" in own]
        blocks = []
        for name in modules:
            rows, columns = plan.targets[name]
            by_rows = is_split_by_rows(name)
            blocks.append(
                Block(
                    rows,
                    columns,
                    rows // (degrees.tp if by_rows else 1),
                    columns // (1 if by_rows else degrees.tp),
                )
            )
        weights = count * (4 if plan.weight_dtype == "float32" else 2)
        stages.append(
            StageMemory(layers, modules, weights, state_bytes(blocks, None), state_bytes(blocks, sketch_width))
        )
    return stages


def describe_plan(config: RunConfig) -> str:
    # The plan may be for other hosts than this one, so settings that need GPUs are taken to have them.
    needs_gpu = config.bf16 or config.fp16 or config.sharding in ("stage2", "stage3")
    plan = ModelPlan.make(config, config.device or ("gpu" if needs_gpu else "cpu"))
    degrees = plan.degrees
    lines = [
        f"Dry run of {config.model_name_or_path}, {degrees}: {len(plan.targets)} modules, r = {config.lora_rank}, "
        f"s = {config.scaling:.4g}, weights in {plan.weight_dtype}",
    ]
    for index, stage in enumerate(stage_memory(plan)):
        kinds = ", ".join(dict.fromkeys(name.rsplit(".", 1)[1] for name in stage.modules))
        lines += [
            f"stage {index}: layers {_ranges(stage.layers)}, {len(stage.modules)} modules{f' ({kinds})' * bool(kinds)}",
            f"  each of its {degrees.tp * degrees.replicas} process(es): weights {byte_size(stage.weights)}, "
            f"gradient state {byte_size(stage.exact)} exact or {byte_size(stage.sketch)} as a sketch",
        ]
    return "\n".join([*lines, "Activations and the framework's own memory come on top."])


def _ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True)) or "none"
