"""Brings what an earlier release stored to the form that `records.py` describes. No other code knows those forms.

Every release so far has written format version 1, so a form is told by the keys that it has. The steps leave alone
whatever has the wrong type, and validation then names it.
"""

from typing import Any

from loraga.tensor_file import TensorFiles

# Version 0.1 trained SFT and RL at these rates if the config gave none. A run that it began keeps its rate.
FORMER_DEFAULT_RATES = (5e-4, 2e-5)
_FORMER_TEMPLATE_DATE = "2024-07-26"  # In the first release, a chat template always printed this date.
_FORMER_KEYS = {
    "the global batch size": "global_batch_size",
    "the length of zero_padding": "zero_padding_length",
    "the digest of the tokenized training data": "data_digest",
    "the algorithm": "algorithm",
    "the digest of init_adapter_path": "init_adapter_digest",
    "the digest of critic_target_modules": "critic_targets_digest",
    "contest": "metric_key",
}


def migrate(stored: dict[str, Any]) -> None:
    """Change the content of a manifest.json or loraga.json in place."""
    training, prompting = _part(stored, "training"), _part(stored, "prompting")
    order = _part(training, "order")

    # The first release used the wording of its messages as keys. It had only AdamW, at the rate in the config.
    for part in (order, _part(training, "best")):
        for key in _FORMER_KEYS.keys() & part.keys():
            part[_FORMER_KEYS[key]] = part.pop(key)
    if "optim" not in order:
        order["optim"] = "adamw"
        training.setdefault("learning_rate", _part(training, "settings").get("learning_rate"))

    order.setdefault("keep_other_text", 0.0)  # Version 0.1 whitened against the task alone.

    # In version 0.1, only GRPO and PPO could start from an adapter, and their reference stayed the base model.
    if order.setdefault("init_adapter_digest", "unset") != "unset" and order.get("algorithm") in ("GRPO", "PPO"):
        _part(training, "settings").setdefault("reference_policy", "base")

    # It stored no date, and it chose among a model's chat templates in another way.
    if prompting and "date" not in prompting:
        prompting |= {"date": _FORMER_TEMPLATE_DATE, "is_template_comparable": False}
    if "modules" in stored and "digest" not in _part(stored, "base"):
        stored.setdefault("prompting", {"date": _FORMER_TEMPLATE_DATE})

    # Version 0.1 never turned bfloat16 on by itself, and its automatic rate was the same for every init.
    training.setdefault("bf16", False)
    for rate in (_part(stored, "learning_rate"), _part(training, "auto_rate")):
        rate.setdefault("init_factor", 1.0)
        rate.setdefault("prompt_factor", 1.0)


def whitening_within(optimizer_state: TensorFiles) -> TensorFiles | None:
    """A checkpoint of version 0.1 holds its whitening in this file, and not in one of its own."""
    return optimizer_state if any(name.endswith(".directions") for name in optimizer_state) else None


def _part(stored: dict[str, Any], key: str) -> dict[str, Any]:
    """The object under `key`. If there is none, it gives an empty one whose changes go nowhere."""
    part = stored.get(key)
    return part if isinstance(part, dict) else {}
