"""The keys under which a checkpoint stores what a resumed run must share with it, and their names in messages.

The keys are part of the stored format. The labels are only wording, and may change.
"""

from collections.abc import Mapping

_LABELS = {
    "global_batch_size": "the global batch size",
    "zero_padding_length": "the length of zero_padding",
    "data_digest": "the digest of the tokenized training data",
    "algorithm": "the algorithm",
    "init_adapter_digest": "the digest of init_adapter_path",
    "critic_targets_digest": "the digest of critic_target_modules",
    "last_step": "the step count",
}
# Earlier checkpoints have these keys. This table must stay as it is, whatever becomes of the labels.
_EARLIER_KEYS = {
    "the global batch size": "global_batch_size",
    "the length of zero_padding": "zero_padding_length",
    "the digest of the tokenized training data": "data_digest",
    "the algorithm": "algorithm",
    "the digest of init_adapter_path": "init_adapter_digest",
    "the digest of critic_target_modules": "critic_targets_digest",
    "contest": "metric_key",
}


def with_current_keys(stored: Mapping[str, object]) -> dict[str, object]:
    return {_EARLIER_KEYS.get(key, key): value for key, value in stored.items()}


def labelled(values: Mapping[str, object]) -> dict[str, object]:
    return {_LABELS.get(key, key): value for key, value in values.items()}


def describe_changes(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """One message for each value that differs. A key that only one side has is not compared."""
    changed = [key for key in now if key in before and before[key] != now[key]]
    return [f"{_LABELS.get(key, key)} was {before[key]} and is now {now[key]}" for key in changed]
