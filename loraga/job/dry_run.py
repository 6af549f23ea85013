"""Prints each stage's modules and each process's memory, from the model's config.json alone."""

from collections.abc import Iterator, Mapping, Sequence

from loraga.config.method import Estimator
from loraga.config.rl import RolloutConfig
from loraga.config.schema import RunConfig
from loraga.console import byte_size
from loraga.job.devices import count_gpus, process_memory
from loraga.job.memory import (
    USABLE_SHARE,
    choose_estimator,
    init_peak,
    init_recomputes_by_itself,
    resident,
    stage_memory,
    training_peak,
)
from loraga.job.model_plan import ModelPlan
from loraga.job.starting_adapter import StartingAdapter
from loraga.report.summary import describe_narrow

_ASSUMED_MEMORY = 80 * 10**9  # A plan for accelerators that this host doesn't have is checked against this.

Parts = Mapping[str, int]  # These are the bytes of a process's peak, by what holds them.


def describe_plan(config: RunConfig) -> str:
    # The plan may be for other hosts than this one, so settings that need GPUs are taken to have them.
    needs_gpu = config.bf16 or config.fp16 or config.sharding in ("stage2", "stage3")
    device = config.device or ("gpu" if needs_gpu or count_gpus() else "cpu")
    config, start = StartingAdapter.open(config)
    plan = ModelPlan.make(config, device, start)
    degrees, stages = plan.degrees, stage_memory(plan)
    is_here = device == "cpu" or (device == "gpu" and count_gpus() > 0)
    memory = process_memory(device, degrees.processes) if is_here else _ASSUMED_MEMORY
    estimator = config.loraga_config().estimator
    if config.loraga_estimator == "auto":
        estimator = choose_estimator(plan, memory)

    lines = [
        f"Dry run of {config.model_name_or_path}, {degrees}: {len(plan.targets)} modules, r = {config.lora_rank}, "
        f"s = {config.scaling:.4g}, weights in {plan.weight_dtype}{plan.quantized_text}",
    ]
    directions = config.loraga_config().directions_needed(config.lora_rank)
    narrow = describe_narrow(plan.targets, config.lora_rank, directions)
    if narrow:
        lines.append(f"narrow: {narrow}")
    peaks: dict[str, list[Parts]] = {"the init": [], "training": []}
    for index, stage in enumerate(stages):
        kinds = ", ".join(dict.fromkeys(name.rsplit(".", 1)[1] for name in stage.modules))
        modules = f"{len(stage.modules)} modules ({kinds})" if kinds else "0 modules"
        lines += [
            f"stage {index}: layers {_ranges(stage.layers)}, {modules}",
            f"  each of its {degrees.tp * degrees.replicas} process(es): weights {byte_size(stage.weights)}, "
            f"gradient state {byte_size(stage.exact)} exact or {byte_size(stage.sketch)} as a sketch",
        ]
        if config.estimates:
            peaks["the init"].append(init_peak(plan, stage, index, estimator))
            lines.append(f"  init      {_sum(peaks['the init'][-1])} ({estimator})")
        peaks["training"].append(training_peak(plan, stage, index))
        lines.append(f"  training  {_sum(peaks['training'][-1])}")

    rows = config.per_device_train_batch_size * config.sequences_in_a_row
    lines.append(f"Activations are estimated for rows of {config.max_length} tokens, {rows} at a time in training.")
    if device == "cpu":
        most = max(resident(plan, parts) for by_stage in peaks.values() for parts in by_stage)
        lines.append(f"With the gaps that freed activations leave in the heap, a process takes {byte_size(most)}.")
    if isinstance(config, RolloutConfig):
        lines.append(
            "The rollout engine, with its own whole model and its cache, and any critic or teacher come on top."
        )
    room = f"a process's {byte_size(memory)}" if is_here else f"a device of {byte_size(memory)} (assumed)"
    verdicts = list(_misfits(plan, peaks, estimator, memory, room))
    return "\n".join(lines + (verdicts or [f"It fits {room}, with a tenth or more left for the framework."]))


def _sum(parts: Parts) -> str:
    terms = [name if name == "weights" else f"{byte_size(size)} {name}" for name, size in parts.items()]
    return f"{byte_size(sum(parts.values()))} = {' + '.join(terms)}"


def _misfits(
    plan: ModelPlan, peaks: Mapping[str, Sequence[Parts]], estimator: Estimator, memory: int, room: str
) -> Iterator[str]:
    """For each phase that needs too much, the keys that shrink the large parts of its fullest stage."""
    for phase, by_stage in peaks.items():
        parts = max(by_stage, key=lambda parts: resident(plan, parts), default={})
        total = sum(parts.values())
        if resident(plan, parts) <= USABLE_SHARE * memory:
            continue
        yield f"It won't fit {room}: on stage {by_stage.index(parts)}, {phase} needs over nine tenths of that."
        for name in sorted(parts, key=lambda name: -parts[name]):
            if parts[name] >= 0.15 * total:
                yield f"  To shrink the {name}: {', or '.join(_remedies(plan, name, estimator, phase))}."


def _remedies(plan: ModelPlan, part: str, estimator: Estimator, phase: str) -> Iterator[str]:
    config, on_accelerator = plan.config, plan.device != "cpu"
    if part == "weights":
        if on_accelerator and plan.weight_dtype == "float32":
            yield "set bf16 and fp16_opt_level: O2"
        if plan.architecture.experts and not config.use_expert_parallel:
            yield "set use_expert_parallel with a data_parallel_degree"
        elif plan.architecture.experts:
            yield "raise data_parallel_degree"
        if config.weight_quantize_algo != "nf4" and all(scheme.levels is None for scheme in plan.quantized.values()):
            yield "set weight_quantize_algo: nf4"
        yield "raise pipeline_parallel_degree or tensor_parallel_degree"
    elif part == "activations":
        if not config.recompute and (phase == "training" or not init_recomputes_by_itself(plan)):
            yield "set recompute: true"
        if phase == "training" and config.per_device_train_batch_size > 1:
            yield "lower per_device_train_batch_size and raise gradient_accumulation_steps"
        if plan.amp_dtype and config.use_flash_attention is False:
            yield "remove use_flash_attention"
        if plan.degrees.tp > 1 and not config.sequence_parallel:
            yield "set sequence_parallel: true"
        yield "lower max_length"
        yield "raise tensor_parallel_degree"
    elif part in ("gradient state", "SVD"):
        if estimator == "sketch":
            yield "lower loraga_sketch_width"
        else:
            yield "set loraga_estimator: sketch"
            if on_accelerator and not config.loraga_gradient_offload:
                yield "set loraga_gradient_offload: true"
        yield "name fewer target_modules"
    else:
        if part in ("optimizer", "update") and config.optim == "whitened":
            yield "set optim: adamw"
        yield "lower lora_rank"
        yield "name fewer target_modules"


def _ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True)) or "none"
