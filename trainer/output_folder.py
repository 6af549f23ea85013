"""The results in `output_dir`: which one a run goes on from, where it saves, and what it may replace.

Nothing is removed before its replacement is complete, and no file of the user's ever is. A run that overwrites
earlier results works in `replacement-N/`, and its results take their place when it has finished.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from loraga import console
from loraga.adapter.files import RECORD, WHITENING
from loraga.adapter.records import AdapterRecord, Progress, Training, describe_changes
from loraga.adapter.request import misfits
from loraga.errors import InputError, raise_problems
from loraga.job.data import HELD_OUT
from loraga.job.earlier import REPLACEMENT_MARK, newest_checkpoint, numbered_checkpoints, replacements
from loraga.storage import hidden_beside, link_or_copy, look_again, remove_folder, staged_folder, writing
from loraga.tensor_file import write_tensors
from trainer.checkpoints import OPTIMIZER, SavedStep
from trainer.metrics import METRICS
from trainer.plan import TrainingPlan

if TYPE_CHECKING:
    from loraga.job.run import Run
    from loraga.parallel.layout import Layout
    from trainer.optimizer import Optimizer

_TRAINING_FILES = (METRICS, HELD_OUT, "loss.png", "reward.png", "kl.png")


class OutputFolder:
    """A run calls `decide_again`, `prepare`, `begin`, `save` and `finish`, in this order."""

    resume: SavedStep | None  # The run goes on from this step or, if it doesn't train, evaluates it.
    work_dir: Path  # This is `output_dir` itself, or a `replacement-N/` in it.
    is_finished: bool  # `adapter/` already is the result of this very run.

    def __init__(self, plan: TrainingPlan) -> None:
        """Looks at `output_dir` without changing it."""
        self._plan, self._config, self._output_dir = plan, plan.config, plan.output_dir
        self._named = plan.earlier.named_checkpoint
        self.adapter_folder = self._output_dir / "adapter"
        self._whitening: Path | None = None  # The first process notes here where it last saved the whitening.
        self._decide()

    # What to go on from

    def _decide(self) -> None:
        self.work_dir, self.is_finished = self._output_dir, False
        if not self._config.do_train:
            self.resume = self._find_trained()
        elif interrupted := self._find_interrupted():
            self.resume, self.work_dir = interrupted, interrupted.folder.parent
        else:
            self.resume = self._find_resume()
            if self._config.overwrite_output_dir:
                self.work_dir = _folder_for_overwriting(self._output_dir)
            elif self.adapter_folder.exists():
                self.is_finished = self._holds_own_result()

    def _find_trained(self) -> SavedStep | None:
        """The weights to evaluate: the named checkpoint, the final adapter or the newest checkpoint."""
        final = self.adapter_folder if self.adapter_folder.exists() else None
        folder = self._named or final or newest_checkpoint(self._output_dir)
        if folder is None:
            return None
        saved, request = SavedStep.open(folder), self._plan.request
        problems = misfits(saved.adapter, request.spec, request.modules) + saved.other_tokens(self._plan)
        raise_problems(problems, f"{folder} doesn't fit this run")
        for key in saved.adapter.prompting.other_templates(self._plan.prompting) if saved.adapter.prompting else []:
            self._plan.notes.append(f"{folder} was trained with another {key} than the one that it is scored with")
        return saved

    def _find_interrupted(self) -> SavedStep | None:
        """The last checkpoint of an unfinished run that overwrites, if this is the very same run."""
        for folder in self._plan.earlier.interrupted_overwrites():
            try:
                saved = SavedStep.open(folder, to_resume=True)
            except InputError as error:
                console.warn(f"this run can't go on from {folder}: {error}")
                continue
            then, now = saved.training, self._plan.record
            is_alike = (then.origin, then.last_step, then.reward_code) == (now.origin, now.last_step, now.reward_code)
            if is_alike and not saved.changed_settings(self._plan) and not saved.differences(self._plan):
                return saved
        return None

    def _find_resume(self) -> SavedStep | None:
        remedy = "Use a new output_dir, or set overwrite_output_dir to start afresh"
        folder, last_step = self._plan.earlier.checkpoint_to_resume(), self._plan.record.last_step
        if folder is None:
            return None
        saved = SavedStep.open(folder, to_resume=True)
        # A run that began at a named checkpoint goes on from its own later ones.
        if self._named and self._named != folder.resolve() and saved.training.origin != str(self._named):
            raise InputError(f"resuming from {self._named} would replace {folder}. {remedy}.")
        raise_problems(saved.differences(self._plan), f"{folder} belongs to another run. {remedy}. What differs")
        if saved.step > last_step:
            raise InputError(f"{folder} is already past this run's {last_step} steps. {remedy}.")
        return saved

    def _holds_own_result(self) -> bool:
        """True if `adapter/` is this run's result, and False if this run extends it. Any other is an error."""
        remedy = "Use a new output_dir, or set overwrite_output_dir to replace it"
        if not (self.adapter_folder / RECORD).exists():
            raise InputError(f"{self.adapter_folder} already exists. {remedy}.")
        result = SavedStep.open(self.adapter_folder)
        before, now = result.training.last_step, self._plan.record.last_step
        changes = result.differences(self._plan)
        if not changes and self.resume and now > before:
            return False
        changes += result.changed_settings(self._plan) + describe_changes({"last_step": before}, {"last_step": now})
        raise_problems(changes, f"{self.adapter_folder} is the result of another run. {remedy}. What differs")
        return True

    def decide_again(self, layout: "Layout") -> None:
        """Another run may have written to `output_dir` before this one locked it. Call it on every rank."""
        with layout.all_or_raise():
            look_again(self.adapter_folder)
            self._decide()
        step = self.resume.step if self.resume else 0
        found = layout.gather((step, self.is_finished, self._replaces and self.work_dir.name))
        if len(set(found)) > 1:
            steps = ", ".join(f"step {step} for rank {number}" for number, (step, *_) in enumerate(found))
            raise InputError(f"the hosts see different results to go on from: {steps}. Check their shared storage.")

    @property
    def _replaces(self) -> bool:
        return self.work_dir != self._output_dir

    @property
    def own_step(self) -> int | None:
        """The resumed step, if the results in `output_dir` up to it are this run's."""
        own_folders = [folder.resolve() for folder in (self._output_dir, *replacements(self._output_dir).values())]
        return self.resume.step if self.resume and self.resume.folder.resolve().parent in own_folders else None

    # Writing, which only the first process does

    def prepare(self) -> None:
        """Make the folder that an overwriting run works in, with what it takes over from the earlier results."""
        if not self._replaces:
            return
        folder, resume = self.work_dir, self.resume
        console.say(f"The earlier results stay until this run is complete. Meanwhile it writes to {folder}.")
        if resume and resume.folder.parent == folder:
            return
        request, earlier_init = self._plan.request, self._output_dir / "init"
        with writing(folder):
            folder.mkdir(exist_ok=True)
            (folder / REPLACEMENT_MARK).touch()
            for name in _TRAINING_FILES:  # A run that failed before its first checkpoint may have left them.
                (folder / name).unlink(missing_ok=True)
            if resume and self.own_step and resume.folder.with_name(METRICS).exists():
                shutil.copyfile(resume.folder.with_name(METRICS), folder / METRICS)
            if resume or not request.sample:
                remove_folder(folder / "init")  # This run makes none, so it is another run's.
            elif request.find_stored(earlier_init, overwrite=True):
                with staged_folder(folder / "init") as staging:
                    shutil.copytree(earlier_init, staging, dirs_exist_ok=True)

    def begin(self) -> None:
        """Say what is resumed, and set another run's metrics aside. Call it once the run is sure to start."""
        if self.resume:
            console.say(f"Resuming from {self.resume.folder}.")
            console.warn(*self.resume.changed_settings(self._plan))
        log = self.work_dir / METRICS
        if self.own_step is None and log.exists() and log.stat().st_size:
            set_aside(log)

    def save(
        self, run: "Run", progress: Progress, optimizer: "Optimizer | None" = None, kept_steps: Collection[int] = ()
    ) -> None:
        """Write `checkpoint-<step>/` or, without an `optimizer`, the final `adapter/`. Call it on every rank.

        The checkpoints of `kept_steps` outlast `save_total_limit`.
        """
        # These import Paddle, which a run that has already finished does without.
        from loraga.adapter.layers import applied_init
        from loraga.adapter.live import collect_adapter, write_adapter
        from loraga.parallel.assemble import assemble

        plan, layout, init = self._plan, run.layout, applied_init(run.model)
        assert init is not None
        is_checkpoint = optimizer is not None
        folder = self.work_dir / (f"checkpoint-{progress.step}" if is_checkpoint else "adapter")
        adapter = collect_adapter(run.model, layout, folder)
        moments = assemble(optimizer.pieces(), layout, folder) if optimizer else {}
        pieces = optimizer.whitening_pieces() if optimizer else None
        is_written = pieces is not None and layout.gather(bool(self._whitening and self._whitening.exists()))[0]
        whitening = {} if pieces is None or is_written else assemble(pieces, layout, folder)
        record = AdapterRecord(
            **adapter.spec.record(),
            base_config=plan.model.architecture.config,
            data_source=plan.data_source,
            prompting=plan.prompting,
            init=(init.record or plan.request.record()).identity(),
            training=Training(**plan.record.stored(), **progress.stored()),
        )
        with layout.all_or_raise():
            if layout.is_first:
                with staged_folder(folder) as staging:
                    write_adapter(replace(adapter, record=record), run.model, staging)
                    if is_checkpoint:
                        write_tensors(staging / OPTIMIZER, moments)
                    if pieces is not None:
                        self._add_whitening(staging / WHITENING, whitening, init.path)
                    if not self._replaces:  # There it can only be this run's own, from before a crash.
                        set_aside(folder)
                if pieces is not None:
                    self._whitening = folder / WHITENING
                if is_checkpoint and self._config.save_total_limit:
                    self._prune(self._config.save_total_limit, kept_steps)

    def _add_whitening(self, path: Path, tensors: dict[str, np.ndarray], init_folder: Path | None) -> None:
        """It never changes and is several times the adapter's size, so the checkpoints and the init share one file.

        Without `tensors`, it is that of this run's last checkpoint.
        """
        if self._whitening and not tensors:
            link_or_copy(self._whitening, path)
            return
        write_tensors(path, dict(sorted(tensors.items())))
        earlier = self.resume.folder if self.resume else init_folder
        if earlier and (earlier / WHITENING).exists() and filecmp.cmp(earlier / WHITENING, path, shallow=False):
            path.unlink()
            link_or_copy(earlier / WHITENING, path)

    def _prune(self, limit: int, kept_steps: Collection[int]) -> None:
        for step, folder in list(numbered_checkpoints(self.work_dir).items())[:-limit]:
            if step not in kept_steps:
                remove_folder(folder)

    def remove_after(self, step: int) -> None:
        """Remove the checkpoints that this run wrote on its way to diverging."""
        _remove_checkpoints(self.work_dir, after=step)

    def open_step(self, step: int) -> SavedStep:
        """One of this run's checkpoints. Those from before a named checkpoint lie beside that one."""
        here = self.work_dir / f"checkpoint-{step}"
        look_again(here / RECORD)
        return SavedStep.open(self._named.with_name(here.name) if self._named and not here.exists() else here)

    def finish(self) -> None:
        """Put the results in the place of those that they overwrite. Call it last of all."""
        if not self._config.overwrite_output_dir:
            return
        if self._replaces:
            earlier = numbered_checkpoints(self._output_dir)
            named_step = next((step for step, folder in earlier.items() if folder.resolve() == self._named), 0)
            _move_results_up(self.work_dir, keep_until=named_step)
        if self._plan.request.sample is None and self._plan.request.config.init_path is None:
            remove_folder(self._output_dir / "init")  # The standard init writes no folder that would replace it.
        for folder in replacements(self._output_dir).values():
            remove_folder(folder)


def _folder_for_overwriting(output_dir: Path) -> Path:
    """Where a run that starts afresh can work without touching any result, finished or not."""

    def has_weights(folder: Path) -> bool:
        return bool(numbered_checkpoints(folder)) or (folder / "adapter").exists()

    if not has_weights(output_dir) and not any((output_dir / name).exists() for name in _TRAINING_FILES):
        return output_dir
    unused = [folder for folder in replacements(output_dir).values() if not has_weights(folder)]
    names = (output_dir / f"replacement-{number}" for number in count(1))
    return next(name for name in names if name in unused or not name.exists())


def _move_results_up(folder: Path, *, keep_until: int) -> None:
    """Move the results in `folder` into `output_dir`, whose own checkpoints after step `keep_until` are removed.

    The new checkpoints move last. So if this is interrupted, the same command resumes from them and does it again.
    """
    output_dir, checkpoints = folder.parent, list(numbered_checkpoints(folder).values())
    others = [path for path in sorted(folder.iterdir()) if path not in checkpoints and not path.name.startswith(".")]
    with writing(output_dir):
        for path in others:
            if path.is_dir():
                remove_folder(output_dir / path.name)
            if path.name == METRICS:  # Resuming needs it too, so it is copied.
                with new_version(output_dir / METRICS, overwrite=True) as draft:
                    shutil.copyfile(path, draft)
            else:
                os.replace(path, output_dir / path.name)
        _remove_checkpoints(output_dir, after=keep_until)
        for path in checkpoints:
            set_aside(output_dir / path.name)  # This can only be a folder that no run of ours completed.
            path.rename(output_dir / path.name)


def _remove_checkpoints(folder: Path, *, after: int) -> None:
    for step, checkpoint in numbered_checkpoints(folder).items():
        if step > after:
            remove_folder(checkpoint)


def set_aside(path: Path) -> None:
    """Rename what is at `path`, such as the adapter of a run that was extended, to a name that is still free."""
    if path.exists():
        names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
        with writing(path):
            kept = path.rename(next(name for name in names if not name.exists()))
        console.say(f"The earlier {path.name}{'/' * kept.is_dir()} is now {kept}.")


@contextmanager
def new_version(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft that then becomes `path`. Without `overwrite`, an earlier file that differs is set aside."""
    draft = hidden_beside(path, "partial")
    try:
        yield draft
        with writing(path):
            if not overwrite and path.exists() and not filecmp.cmp(path, draft, shallow=False):
                set_aside(path)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
