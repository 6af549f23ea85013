"""One saved step of a run, a `checkpoint-N/` or the final `adapter/`, and whether it belongs to a planned run.

A checkpoint is an adapter folder with the optimizer's state added. All its tensors are whole, and the
step count is the position in the data, so any layout can continue from it.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from loraga.adapter.files import (
    MANIFEST,
    RECORD,
    WHITENING,
    Adapter,
    Init,
    Tensors,
    check_whitening,
    module_shapes,
)
from loraga.adapter.migrations import whitening_within
from loraga.adapter.records import AdapterRecord, InitRecord, Training, describe_changes
from loraga.adapter.request import misfits
from loraga.errors import InputError
from loraga.families import config_changes
from loraga.tensor_file import TensorFiles
from trainer.plan import TrainingPlan

OPTIMIZER = "optimizer_state.safetensors"
_FROM_ELSEWHERE = "To train, use a new output_dir. To score an adapter from elsewhere, run `loraga generate --input`."


@dataclass
class SavedStep:
    """A checkpoint or a final adapter that has been opened and checked."""

    folder: Path
    adapter: Adapter
    record: AdapterRecord
    training: Training
    started_from: InitRecord

    @classmethod
    def open(cls, folder: Path, *, to_resume: bool = False) -> "SavedStep":
        """With `to_resume` it checks every file of a checkpoint, so that damage shows before any weights load."""
        if not (folder / RECORD).is_file():
            if (folder / MANIFEST).exists():
                raise InputError(f"{folder} is an init: name it in loraga_init_path")
            raise InputError(f"{folder} is no checkpoint: it has no {RECORD}. {_FROM_ELSEWHERE}")
        adapter = Adapter.load(folder)
        record = adapter.record
        if record is None or record.training is None or record.init is None:
            raise InputError(f"{folder} was not written by a training command. {_FROM_ELSEWHERE}")
        saved = cls(folder, adapter, record, record.training, record.init)
        if to_resume:
            _ = saved.optimizer_state, saved.whitening
            if saved.training.scheduler_step is None:
                raise InputError(f"{folder / RECORD} is damaged at training.scheduler_step. Restore or remove it.")
        return saved

    @property
    def step(self) -> int:
        return self.training.step

    @cached_property
    def optimizer_state(self) -> TensorFiles:
        return TensorFiles(self.folder / OPTIMIZER).verified()

    @cached_property
    def whitening(self) -> Tensors | None:
        """That of the whitened optimizer, if the run had it."""
        if self.training.order.optim != "whitened":
            return None
        stored = whitening_within(self.optimizer_state) or TensorFiles(self.folder / WHITENING).verified()
        check_whitening(stored, module_shapes(self.adapter.factors), stored.paths[0])
        return stored

    def init(self) -> Init:
        return self.adapter.as_init(self.started_from)

    def differences(self, plan: TrainingPlan) -> list[str]:
        """Why this is no step of the planned run: another order of the rows, another model or another init."""
        record, request = self.record, plan.request
        before, now = self.training.order.stored(), plan.record.order.stored()
        has_other_tokens = before["data_digest"] != now["data_digest"]
        if has_other_tokens and plan.is_retokenized(record.data_source, self.started_from.sample, record.prompting):
            del before["data_digest"]
        problems = describe_changes(before, now) + config_changes(record.base_config, plan.model.architecture)
        problems += self.other_tokens(plan)
        if request.config.init_path is None:
            return problems + request.differences(self.init())
        problems += misfits(self.adapter, request.spec, request.modules)  # The named init may have no digest.
        if not self._starts_from(request.named_init()):
            problems.append("it started from another init than the one in loraga_init_path")
        return problems

    def other_tokens(self, plan: TrainingPlan) -> list[str]:
        """A message if the planned run adds other tokens than this step has."""
        before = self.record.prompting.new_special_tokens if self.record.prompting else []
        return describe_changes(
            {"new_special_tokens": before}, {"new_special_tokens": plan.prompting.new_special_tokens}
        )

    def _starts_from(self, init: Init) -> bool:
        has_same_record = init.record is not None and init.record.identity().stored() == self.started_from.stored()
        if not has_same_record or init.spec != self.adapter.spec or set(init.factors) != set(self.adapter.factors):
            return False
        start = self.adapter.start or {}  # In 16 bits, a run starts from the rounded factors.
        return all(np.allclose(init.factors[name], start[name], atol=1e-2) for name in start)

    def changed_settings(self, plan: TrainingPlan) -> list[str]:
        """The planned run's changes to the settings that may change on resuming, such as the learning rate."""
        return describe_changes(self.training.settings, plan.record.settings)
