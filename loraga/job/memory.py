"""What each process holds in the init and in training, and which estimator that leaves room for."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loraga.config.method import STEP_ENTRIES, Estimator
from loraga.config.schema import RunConfig
from loraga.estimate.sizes import (
    OTHER_LENGTH,
    OTHER_ROWS,
    Block,
    batch_tokens,
    experts_solved_at_once,
    other_text_bytes,
    state_bytes,
    svd_bytes,
    whitening_bytes,
)
from loraga.job.activations import Activations, Footprint
from loraga.job.model_plan import ModelPlan
from loraga.spec.names import expert_index, layer_index
from loraga.spec.quantization import table_schemes
from loraga.spec.tensors import stage_layers, stage_table, tensor_table
from loraga.tensor_file import FLOAT_DTYPES

USABLE_SHARE = 0.9  # The rest of the memory is left for the framework, and for the gaps between the allocator's blocks.
# On CPU, the heap keeps the blocks that are freed. With long rows, the gaps measured 40 to 60% of the activations.
_HEAP_GAPS = 0.5


@dataclass(frozen=True)
class StageMemory:
    """The bytes in each process of one stage. Under expert parallelism, in those of its first replica."""

    layers: list[int]
    modules: dict[str, Block]  # These are the targets.
    weights: int
    exact: int
    sketch: int
    whitening: int  # The whitened optimizer holds this much beyond AdamW's state.
    unpacking: int  # A quantized weight takes up to this much while it is turned into floats.
    float_weights: Counter[int | None]  # For each layer, this counts the entries of its linear weights that are floats.


def stage_memory(plan: ModelPlan) -> list[StageMemory]:
    model, degrees, config = plan.architecture, plan.degrees, plan.config
    table = tensor_table(model, plan.fusion, degrees.tp)
    sketch_width = config.loraga_config().sketch_columns(config.lora_rank)
    width, schemes = FLOAT_DTYPES[plan.weight_dtype].itemsize, table_schemes(model, table, plan.quantized)
    if degrees.spread_experts and model.experts:
        held_experts = model.experts.count // degrees.dp
        table = {name: entry for name, entry in table.items() if (expert_index(name) or 0) < held_experts}

    stages = []
    for layers in stage_layers(model, degrees.pp, degrees.virtual):
        weights = largest_packed = 0
        modules: dict[str, Block] = {}
        float_weights: Counter[int | None] = Counter()
        for name, entry in stage_table(model, table, layers).items():
            module, held = name.removesuffix(".weight"), entry.held_shape(degrees.tp)
            if module in plan.targets:
                modules[module] = Block(*entry.shape, *held)
            if name in schemes:
                weights += schemes[name].held_bytes(entry.shape, held)
                largest_packed = max(largest_packed, math.prod(held))
                continue
            weights += math.prod(held) * (4 if entry.is_float32 else width)
            if entry.role == "linear":
                float_weights[layer_index(name)] += math.prod(held)
        blocks = list(modules.values())
        other_text = other_text_bytes(blocks) if config.other_text_weight else 0
        exact, sketch = (state_bytes(blocks, w, whitened=config.whitens) + other_text for w in (None, sketch_width))
        # One tile of a weight is unpacked at a time, by way of about three float32 copies.
        unpacking = 3 * 4 * min(largest_packed, 2**22 if plan.device == "cpu" else 2**26)
        whitening = whitening_bytes(blocks)
        stages.append(StageMemory(layers, modules, weights, exact, sketch, whitening, unpacking, float_weights))
    return stages


def resident(plan: ModelPlan, parts: Mapping[str, int]) -> int:
    """The memory that a process takes at a peak with these parts, without the framework's own."""
    gaps = _HEAP_GAPS * parts.get("activations", 0) if plan.device == "cpu" else 0
    return sum(parts.values()) + round(gaps)


def choose_estimator(plan: ModelPlan, memory: int) -> Estimator:
    """The sketch, if the exact init and its activations wouldn't fit into a process's `memory`, and it needs less."""
    if plan.config.loraga_gradient_offload:
        return "exact"
    stages = stage_memory(plan)

    def peak(estimator: Estimator) -> int:
        return max(resident(plan, init_peak(plan, stage, number, estimator)) for number, stage in enumerate(stages))

    exact = peak("exact")
    return "sketch" if exact > USABLE_SHARE * memory and peak("sketch") < exact else "exact"


def init_recomputes_by_itself(plan: ModelPlan) -> bool:
    """Whether the init recomputes the layers of a long row even without `recompute`."""
    return plan.device == "cpu" and plan.degrees.pp == 1 and not plan.degrees.spread_experts


def init_peak(plan: ModelPlan, stage: StageMemory, number: int, estimator: Estimator) -> dict[str, int]:
    """The parts of the most that a process of stage `number` holds during the init, in bytes."""
    config, degrees, blocks = plan.config, plan.degrees, list(stage.modules.values())
    init = config.loraga_config()
    # A micro-batch has one row of max_length. On CPU it takes only as much memory as a short row, where it can.
    tokens = config.sequences_in_a_row * config.max_length
    packed_tokens, layers = batch_tokens(plan.device, config.max_length), len(stage.layers)
    recomputed = always_recomputed = layers if config.recompute else 0
    if init_recomputes_by_itself(plan):
        recomputed = max(recomputed, layers - layers * packed_tokens // tokens)
    micro_batches = math.ceil(init.sample_size(config.per_device_train_batch_size, degrees.replicas) / degrees.replicas)

    # Each target's input and output gradient are taken to float32. The exact estimator then forms their product.
    largest = max(blocks, key=lambda block: block.held_rows * block.held_columns, default=Block(0, 0, 0, 0))
    collecting = 4 * tokens * (largest.held_rows + largest.held_columns)
    if estimator == "exact":
        collecting += 4 * largest.held_rows * largest.held_columns
    passing = max(collecting, stage.unpacking)
    extra = {index: Footprint(_rounded_weights(plan, stage, index), passing) for index in stage.layers}
    in_flight = _in_flight(plan, number, micro_batches)
    activations = Activations(plan, config.sequences_in_a_row).peak(stage.layers, in_flight, recomputed, extra)

    state, sketch_width = stage.exact, None
    if estimator == "sketch":
        state, sketch_width = stage.sketch, init.sketch_columns(config.lora_rank)
    is_offloaded = estimator == "exact" and config.loraga_gradient_offload and plan.device != "cpu"
    if is_offloaded:
        state -= 4 * sum(block.held_rows * block.held_columns for block in blocks)
    together = degrees.tp * degrees.replicas > 1
    directions = init.directions_needed(config.lora_rank)
    svd = max(
        svd_bytes(own, stacked, directions, sketch_width, together, is_offloaded)
        for own, stacked in _solved_alike(plan, stage)
    )
    phases = [{"gradient state": state, "activations": activations}, {"gradient state": state, "SVD": svd}]
    if config.other_text_weight:  # That text has a short pass before the task's, which sums only its curvature.
        other = Activations(plan, min(packed_tokens, OTHER_ROWS * OTHER_LENGTH) / config.max_length)
        peak = other.peak(stage.layers, in_flight, always_recomputed, extra)
        phases.append({"gradient state": stage.whitening, "activations": peak})
    largest_phase = max(phases, key=lambda parts: sum(parts.values()))
    return {"weights": stage.weights, "adapter": _factor_bytes(config, blocks)} | largest_phase


def _solved_alike(plan: ModelPlan, stage: StageMemory) -> list[tuple[list[Block], int]]:
    """The dense targets, and the experts'. With each goes how many of them are solved as one stack."""
    dense = [block for name, block in stage.modules.items() if expert_index(name) is None]
    routed = [block for name, block in stage.modules.items() if expert_index(name) is not None]
    if not routed:
        return [(dense, 1)]
    most = experts_solved_at_once(routed[0].rows * routed[0].columns, plan.device)
    return [(dense, 1), (routed, min(most, len({expert_index(name) for name in stage.modules} - {None})))]


def training_peak(plan: ModelPlan, stage: StageMemory, number: int) -> dict[str, int]:
    """The same for a supervised step."""
    config, degrees = plan.config, plan.degrees
    factors = _factor_bytes(config, list(stage.modules.values()))
    has_start = config.lora_init == "lora_ga"  # Each layer then keeps A₀ and B₀ too.
    # With the base kept, a layer computes with factors of twice the rank. docs/export.md says when that is.
    is_rounded = bool(plan.amp_dtype or plan.quantized or config.lora_dropout)
    is_doubled = has_start and (is_rounded if config.loraga_keep_base == "auto" else config.loraga_keep_base)
    lora_rank, width = config.lora_rank * (2 if is_doubled else 1), 2 if plan.amp_dtype else 4
    rows = config.per_device_train_batch_size * config.sequences_in_a_row
    tokens, experts = rows * config.max_length, plan.architecture.experts

    kept: dict[int | None, float] = defaultdict(float)
    for name, block in stage.modules.items():
        own_tokens: float = tokens
        if experts and expert_index(name) is not None:
            own_tokens *= experts.routing.top_k / experts.count * (degrees.dp if degrees.spread_experts else 1)
        thin = own_tokens * lora_rank * width
        dropped = own_tokens * block.held_rows * (width + 1) if config.lora_dropout else 0  # This includes the mask.
        copies = (block.held_rows + block.held_columns) * lora_rank * width if is_doubled or plan.amp_dtype else 0
        kept[layer_index(name)] += thin + dropped + copies
    extra = {i: Footprint(kept[i] + _rounded_weights(plan, stage, i), stage.unpacking) for i in stage.layers}
    in_flight = _in_flight(plan, number, config.gradient_accumulation_steps)
    passes = Activations(plan, rows)
    activations = passes.peak(stage.layers, in_flight, len(stage.layers) if config.recompute else 0, extra)

    optimizer, update = 2 * factors, 0
    if config.optim == "whitened":  # It holds a direction for each factor, and ten copies of those that it is at.
        optimizer += stage.whitening
        stacks: Counter[tuple[int, int]] = Counter()
        for block, alike in Counter(stage.modules.values()).items():
            stacks.update({(axis, size): alike * held for axis, (size, held) in enumerate(block.sides)})
        update = factors + 10 * 4 * min(config.lora_rank * max(stacks.values(), default=0), STEP_ENTRIES)
    parts = {"weights": stage.weights, "adapter": factors * (2 if has_start else 1), "gradients": factors}
    parts["optimizer"] = optimizer // degrees.sharding
    return parts | ({"activations": activations} if activations >= update else {"update": update})


def _factor_bytes(config: RunConfig, blocks: Sequence[Block]) -> int:
    return 4 * config.lora_rank * sum(block.held_rows + block.held_columns for block in blocks)


def _rounded_weights(plan: ModelPlan, stage: StageMemory, layer: int) -> int:
    """Under O1, each pass keeps a 16-bit copy of a layer's weights."""
    return 2 * stage.float_weights[layer] if plan.amp_dtype and plan.weight_dtype == "float32" else 0


def _in_flight(plan: ModelPlan, stage: int, micro_batches: int) -> float:
    """How many micro-batches have had their forward pass on `stage` and not their backward pass, at the most."""
    stages, chunks = plan.degrees.pp, plan.degrees.virtual
    if chunks == 1:
        return min(stages - stage, micro_batches)
    micro_batches += -micro_batches % stages
    if micro_batches < 2 * stages:  # Fleet then runs all forward passes first.
        return micro_batches
    return min((2 * (stages - stage - 1) + (chunks - 1) * stages + 1) / chunks, micro_batches)
