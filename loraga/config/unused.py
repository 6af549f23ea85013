"""Finds the keys that a config sets to no purpose, because another of its keys leaves them nothing to do.

They are named and not refused: PaddleNLP leaves most of them idle too, and its recipes are full of such pairs.
"""

from loraga.config.rl import RolloutConfig
from loraga.config.schema import RunConfig

_Rule = tuple[object, str, str]  # whether it applies, the setting that is the cause, and the keys that it leaves idle

_OF_THE_ESTIMATE = (
    "loraga_stable_gamma loraga_direction loraga_scale loraga_estimator loraga_sketch_width loraga_gradient_offload "
    "init_from"
)


def unused_keys(config: RunConfig, *, is_sharded: bool, estimator: str) -> list[str]:
    """One sentence for each cause. A key that only repeats its default asks for nothing, and is left out."""
    fields = type(config).model_fields
    changed = {key for key in config.model_fields_set if getattr(config, key) != fields[key].default}
    has_plain_replicas = (config.data_parallel_degree or 1) > 1 and not is_sharded
    sharding_rule = (has_plain_replicas, "a run with data_parallel_degree alone", "sharding")
    sentences = []
    for applies, cause, keys in [*_of_the_init(config, estimator), *_of_training(config), sharding_rule]:
        unused = [key for key in keys.split() if key in changed]
        if applies and unused:
            sentences.append(f"{cause} doesn't use {' or '.join(unused)}.")
            changed -= set(unused)
    return sentences


def _of_the_init(config: RunConfig, estimator: str) -> list[_Rule]:
    method, scale = config.lora_init, config.loraga_scale
    return [
        (method == "whitened", "lora_init: whitened", "loraga_stable_gamma loraga_direction loraga_scale"),
        (config.init_adapter_path, "a start from init_adapter_path", f"lora_init {_OF_THE_ESTIMATE}"),
        (config.loraga_init_path, "a start from loraga_init_path", _OF_THE_ESTIMATE),
        (config.keep_other_text and not config.whitens, "a run with optim: adamw", "keep_other_text"),
        (method == "standard", "lora_init: standard", _OF_THE_ESTIMATE),
        (method == "lora_one", "lora_init: lora_one", "loraga_direction loraga_scale"),
        (method == "lora_ga" and scale != "stable", f"loraga_scale: {scale}", "loraga_stable_gamma"),
        (estimator == "sketch", "loraga_estimator: sketch", "loraga_gradient_offload"),
        (estimator == "exact", "loraga_estimator: exact", "loraga_sketch_width"),
    ]


def _of_training(config: RunConfig) -> list[_Rule]:
    schedule = config.lr_scheduler_type
    generates = isinstance(config, RolloutConfig) or config.eval_with_do_generation or config.do_predict
    return [
        (schedule == "constant", "lr_scheduler_type: constant", "warmup_steps warmup_ratio"),
        (schedule != "cosine", f"lr_scheduler_type: {schedule}", "num_cycles"),
        (schedule != "polynomial", f"lr_scheduler_type: {schedule}", "lr_end power"),
        (config.warmup_steps, "a run with warmup_steps", "warmup_ratio"),
        (config.interval != "steps", f"evaluation_strategy: {config.interval}", "eval_steps"),
        (config.save_strategy != "steps", f"save_strategy: {config.save_strategy}", "save_steps"),
        (not config.report_to, "a run without report_to", "logging_dir run_name"),
        (getattr(config, "loss_type", None) != "simpo", "a run without loss_type: simpo", "simpo_gamma"),
        (getattr(config, "has_reference", True) is False, "a loss without a reference", "reference_policy"),
        (not config.eval_drift, "eval_drift: false", "drift_dataset_name_or_path"),
        (not config.fp16, "a run without fp16", "scale_loss"),
        (not generates, "a run without eval_with_do_generation or do_predict", "max_new_tokens"),
        (config.tensor_parallel_degree == 1, "a run without tensor_parallel_degree", "sequence_parallel"),
    ]
