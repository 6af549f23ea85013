"""What earlier runs left in `output_dir`, and the settings that a run takes over from the one that it continues."""

import datetime
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from loraga.adapter.files import MANIFEST, RECORD, WHITENING
from loraga.adapter.migrations import FORMER_DEFAULT_RATES
from loraga.adapter.records import AdapterRecord, InitRecord, Manifest, SampleRecord, Training
from loraga.config.method import Estimator, default_gammas
from loraga.config.rl import GRPOConfig
from loraga.config.schema import RunConfig
from loraga.launch.degrees import Degrees
from loraga.launch.launcher import LAUNCH_DATE

REPLACEMENT_MARK = ".replacement"  # This file tells our folders from any that the user has named alike.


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


class EarlierResults:
    """Finds the result that a run goes on from. Its record is read once, when it is first needed."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        named = config.resume_from_checkpoint
        self.named_checkpoint = Path(named).expanduser().resolve() if named else None
        self._output_dir = Path(config.output_dir).expanduser() if config.output_dir else None
        folders = [self.checkpoint_to_resume(), self.named_checkpoint]
        if self._output_dir and not config.overwrite_output_dir:
            folders += [self._output_dir / "adapter", self._output_dir / "init"]
        files = (folder / name for folder in folders if folder for name in (RECORD, MANIFEST))
        self.path = next((path for path in files if path.is_file()), None)

    def checkpoint_to_resume(self) -> Path | None:
        """The newest one in `output_dir`, unless that is to be overwritten, or else the one that the config names."""
        if self._output_dir and not self._config.overwrite_output_dir:
            return newest_checkpoint(self._output_dir) or self.named_checkpoint
        return self.named_checkpoint

    def interrupted_overwrites(self) -> list[Path]:
        """The last checkpoints of unfinished runs that this one may be repeating with `overwrite_output_dir`."""
        if not self._output_dir or not self._config.overwrite_output_dir:
            return []
        folders = list(reversed(replacements(self._output_dir).values()))
        if not (self._output_dir / "adapter").exists():
            folders.append(self._output_dir)  # That run had nothing to replace.
        return [checkpoint for checkpoint in map(newest_checkpoint, folders) if checkpoint]

    @cached_property
    def _record(self) -> AdapterRecord | Manifest | None:
        if self.path is None:
            return None
        return Manifest.read(self.path) if self.path.name == MANIFEST else AdapterRecord.read(self.path)

    @property
    def _init(self) -> InitRecord | None:
        return self._record.init if isinstance(self._record, AdapterRecord) else self._record

    def sample(self) -> SampleRecord | None:
        return self._init.sample if self._init else None

    def algorithm(self) -> str | None:
        training = self._record.training if isinstance(self._record, AdapterRecord) else None
        return training.order.stored().get("algorithm") if training else None

    def estimator(self) -> Estimator | None:
        return self._init.settings.loraga_estimator if self._init else None

    def template_date(self) -> str:
        """The date for a chat template to print: the one that the run began with, or else today's."""
        record = self._record
        if record is None and (interrupted := self.interrupted_overwrites()):
            record = AdapterRecord.read(interrupted[0] / RECORD)
        stored = record.prompting.date if record and record.prompting else None
        return stored or os.environ.get(LAUNCH_DATE) or datetime.date.today().isoformat()

    def kept_keys(self, device: str) -> dict[str, Any]:
        """The keys that the config leaves unset, and whose default is another than in the result that it continues.

        Defaults follow the release, the rate and the device's memory, and a run must end as it began.
        """
        if not self._config.do_train or self._init is None:
            return {}
        training = self._record.training if isinstance(self._record, AdapterRecord) else None
        kept = _kept_from_training(self._config, training, device) if training else {}

        # A measured rate suits any γ. A given one does not, so it keeps another γ only in the middle of a run.
        # An init that was made for a measured rate is scaled to this run's own γ instead.
        config, gamma = self._config.with_keys(**kept), self._init.settings.loraga_stable_gamma
        defaults = default_gammas(config.lora_init)
        suits_rate = config.learning_rate == "auto" and not self._init.gamma_for_auto_rate
        may_keep_gamma = config.loraga_stable_gamma is None and (training or suits_rate)
        if may_keep_gamma and gamma in defaults and gamma != config.loraga_config().stable_gamma:
            kept["loraga_stable_gamma"] = gamma
        if "keep_other_text" not in config.model_fields_set and config.whitens and self._lacks_other_text(training):
            kept["keep_other_text"] = 0.0
        return kept

    def _lacks_other_text(self, training: Training | None) -> bool:
        """Whether the result comes from a whitening that was measured on the task alone."""
        assert self.path and self._init
        if training:
            return not training.order.keep_other_text
        return self.path.with_name(WHITENING).exists() and not self._init.settings.keep_other_text


def _kept_from_training(config: RunConfig, training: Training, device: str) -> dict[str, Any]:
    given, kept = config.model_fields_set, {}
    if "learning_rate" not in given and training.settings.get("learning_rate") in FORMER_DEFAULT_RATES:
        kept["learning_rate"] = training.settings["learning_rate"]
    if "optim" not in given and training.order.optim != config.with_keys(**kept).optim:
        kept["optim"] = training.order.optim
    has_reference = "reference_policy" in type(config).model_fields
    if has_reference and "reference_policy" not in given and training.settings.get("reference_policy") == "base":
        kept["reference_policy"] = "base"
    if isinstance(config, GRPOConfig) and config.has_default_batch:
        one_micro_batch = config.per_device_train_batch_size * Degrees.from_config(config).replicas
        if training.order.global_batch_size == one_micro_batch:
            kept["gradient_accumulation_steps"] = 1
    if device != "cpu" and config.bf16 is None and not config.fp16 and training.bf16 is False:
        kept["bf16"] = False
    return kept
