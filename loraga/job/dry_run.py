"""Each stage's modules and each process's memory, from the model's config.json alone."""

import math
from dataclasses import dataclass

from loraga.config.schema import RunConfig
from loraga.console import byte_size
from loraga.estimate.sizes import Block, state_bytes, whitening_bytes
from loraga.job.plan import ModelPlan
from loraga.spec.names import expert_index
from loraga.spec.quantization import table_schemes
from loraga.spec.tensors import Entry, stage_layers, stage_table, tensor_table
from loraga.tensor_file import FLOAT_DTYPES


@dataclass(frozen=True)
class StageMemory:
    """The bytes in each process of one stage. Under expert parallelism, in those of its first replica."""

    layers: list[int]
    modules: list[str]
    weights: int
    exact: int
    sketch: int
    whitening: int  # The whitened optimizer holds this much beyond AdamW's state.


def stage_memory(plan: ModelPlan) -> list[StageMemory]:
    model, degrees, config = plan.architecture, plan.degrees, plan.config
    table = tensor_table(model, plan.fusion, degrees.tp)
    sketch_width = config.loraga_config().sketch_columns(config.lora_rank)
    held_experts = model.experts.count // (degrees.dp if degrees.spread_experts else 1) if model.experts else 1
    width, schemes = FLOAT_DTYPES[plan.weight_dtype].itemsize, table_schemes(model, table, plan.quantized)

    def held_bytes(name: str, entry: Entry) -> int:
        held = entry.held_shape(degrees.tp)
        if name in schemes:
            return schemes[name].held_bytes(entry.shape, held)
        return math.prod(held) * (4 if entry.role == "router" else width)

    stages = []
    for layers in stage_layers(model, degrees.pp, degrees.virtual):
        own = {n: e for n, e in stage_table(model, table, layers).items() if (expert_index(n) or 0) < held_experts}
        weights = sum(held_bytes(name, entry) for name, entry in own.items())
        modules = {name: own[f"{name}.weight"] for name in plan.targets if f"{name}.weight" in own}
        blocks = [Block(*entry.shape, *entry.held_shape(degrees.tp)) for entry in modules.values()]
        exact, sketch = (state_bytes(blocks, w, whitened=config.lora_init == "whitened") for w in (None, sketch_width))
        stages.append(StageMemory(layers, list(modules), weights, exact, sketch, whitening_bytes(blocks)))
    return stages


def describe_plan(config: RunConfig) -> str:
    # The plan may be for other hosts than this one, so settings that need GPUs are taken to have them.
    needs_gpu = config.bf16 or config.fp16 or config.sharding in ("stage2", "stage3")
    plan = ModelPlan.make(config, config.device or ("gpu" if needs_gpu else "cpu"))
    degrees = plan.degrees
    lines = [
        f"Dry run of {config.model_name_or_path}, {degrees}: {len(plan.targets)} modules, r = {config.lora_rank}, "
        f"s = {config.scaling:.4g}, weights in {plan.weight_dtype}{plan.quantized_text}",
    ]
    for index, stage in enumerate(stage_memory(plan)):
        kinds = ", ".join(dict.fromkeys(name.rsplit(".", 1)[1] for name in stage.modules))
        lines += [
            f"stage {index}: layers {_ranges(stage.layers)}, {len(stage.modules)} modules{f' ({kinds})' * bool(kinds)}",
            f"  each of its {degrees.tp * degrees.replicas} process(es): weights {byte_size(stage.weights)}, "
            f"gradient state {byte_size(stage.exact)} exact or {byte_size(stage.sketch)} as a sketch",
        ]
        if config.optim == "whitened":
            lines[-1] += f", whitening {byte_size(stage.whitening)} in training"
    return "\n".join([*lines, "Activations and the framework's own memory come on top."])


def _ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True)) or "none"
