"""What earlier runs left in `output_dir`, and the settings that a run takes over from the one that it continues."""

import re
from pathlib import Path
from typing import Any

from loraga.adapter.files import MANIFEST, RECORD
from loraga.config.method import AUTO_RATE_GAMMA, DEFAULT_GAMMA
from loraga.config.rl import GRPOConfig
from loraga.config.schema import RunConfig
from loraga.launch.degrees import Degrees
from loraga.storage import read_json

REPLACEMENT_MARK = ".replacement"  # This file tells our folders from any that the user has named alike.
_RELEASED_RATES = (5e-4, 2e-5)  # Until version 0.2, SFT and RL trained at these rates if the config gave none.


def numbered_checkpoints(folder: Path) -> dict[int, Path]:
    """The complete checkpoints by step, oldest first."""
    return _numbered(folder, "checkpoint", RECORD)


def replacements(output_dir: Path) -> dict[int, Path]:
    """The folders of runs that were to replace the results in `output_dir`, and haven't finished. Oldest first."""
    return _numbered(output_dir, "replacement", REPLACEMENT_MARK)


def _numbered(folder: Path, kind: str, content: str) -> dict[int, Path]:
    names = (re.fullmatch(rf"{kind}-(\d+)", path.parent.name) for path in folder.glob(f"*/{content}"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


def newest_checkpoint(folder: Path) -> Path | None:
    return next(reversed(numbered_checkpoints(folder).values()), None)


def named_checkpoint(config: RunConfig) -> Path | None:
    named = config.resume_from_checkpoint
    return Path(named).expanduser().resolve() if named else None


def interrupted_overwrites(config: RunConfig) -> list[Path]:
    """The last checkpoints of unfinished runs that this one may be repeating with `overwrite_output_dir`."""
    if not config.overwrite_output_dir:
        return []
    output_dir = Path(str(config.output_dir)).expanduser()
    folders = list(reversed(replacements(output_dir).values()))
    if not (output_dir / "adapter").exists():
        folders.append(output_dir)  # That run had nothing to replace.
    return [checkpoint for checkpoint in map(newest_checkpoint, folders) if checkpoint]


def continued_record(config: RunConfig, *, if_interrupted: bool = False) -> Path | None:
    """The record or manifest of the result that this run goes on from.

    A run that overwrites goes on only from a checkpoint that it names or, `if_interrupted`, from its own.
    """
    folders = [named_checkpoint(config)]
    if config.output_dir and not config.overwrite_output_dir:
        output_dir = Path(config.output_dir).expanduser()
        folders = [newest_checkpoint(output_dir), *folders, output_dir / "adapter", output_dir / "init"]
    elif config.output_dir and if_interrupted:
        folders += interrupted_overwrites(config)
    records = (folder / name for folder in folders if folder for name in (RECORD, MANIFEST))
    return next((path for path in records if path.is_file()), None)


def kept_keys(config: RunConfig, device: str) -> dict[str, Any]:
    """The keys that the config leaves unset, and whose default is another than in the result that it continues.

    Defaults follow the release, the rate and the device's memory, and a run must end as it began.
    """
    path = continued_record(config)
    if path is None or not config.do_train:
        return {}
    record, given, kept = read_json(path), config.model_fields_set, {}
    if training := record.get("training"):
        rate = training.get("settings", {}).get("learning_rate")
        if "learning_rate" not in given and rate in _RELEASED_RATES:
            kept["learning_rate"] = rate
        optim = training.get("order", {}).get("optim", "adamw")
        if "optim" not in given and optim != config.with_keys(**kept).optim:
            kept["optim"] = optim
        if isinstance(config, GRPOConfig) and config.has_default_batch:
            order = training.get("order", {})
            single = config.per_device_train_batch_size * Degrees.from_config(config).replicas
            if order.get("global_batch_size", order.get("the global batch size")) == single:
                kept["gradient_accumulation_steps"] = 1
        if device != "cpu" and config.bf16 is None and not config.fp16 and training.get("bf16", False) is False:
            kept["bf16"] = False

    config, init = config.with_keys(**kept), record.get("init", record).get("settings", {})
    # A measured rate suits any γ. A given one does not, so it keeps another γ only in the middle of a run.
    gamma, method = init.get("loraga_stable_gamma"), config.lora_init
    is_default = gamma in (DEFAULT_GAMMA[method], AUTO_RATE_GAMMA.get(method, DEFAULT_GAMMA[method]))
    may_keep_gamma = config.loraga_stable_gamma is None and (training or config.learning_rate == "auto")
    if is_default and may_keep_gamma and gamma != config.loraga_config().stable_gamma:
        kept["loraga_stable_gamma"] = gamma
    return kept


def stored_estimator(config: RunConfig) -> str | None:
    path = continued_record(config)
    record = read_json(path) if path else {}
    return record.get("init", record).get("settings", {}).get("loraga_estimator")
