"""Owns the results in `output_dir`: what to resume, what may be replaced, and saving in any layout.

A checkpoint is an adapter folder with the optimizer's state added. All its tensors are whole, and the
step count is the position in the data, so any layout can continue from it.
"""

import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loraga import console
from loraga.adapter.files import BASE_CONFIG, MANIFEST, RECORD, Adapter, Init, Tensors, check_whitening, module_shapes
from loraga.adapter.request import misfits
from loraga.base.hub import portable_name
from loraga.errors import InputError, raise_problems
from loraga.families import config_changes
from loraga.job.earlier import (
    interrupted_overwrites,
    named_checkpoint,
    newest_checkpoint,
    numbered_checkpoints,
    replacements,
)
from loraga.job.plan import DATA_SOURCE
from loraga.storage import look_again, read_json, remove_folder, staged_folder, write_json, writing
from loraga.tensor_file import TensorFiles, write_tensors
from trainer.metrics import METRICS
from trainer.output_files import finish_replacement, folder_for_overwriting, set_aside, start_replacement
from trainer.plan import TrainingPlan
from trainer.resume_keys import describe_changes, with_current_keys

if TYPE_CHECKING:
    from loraga.job.run import Run
    from loraga.parallel.layout import Layout
    from loraga.parallel.placement import Placement

OPTIMIZER = "optimizer_state.safetensors"
TRAINER_STATE = "trainer_state.json"  # the stock loop reads it
# Settings that change the result, but that a run may change when it resumes.
_ADJUSTABLE = """
    learning_rate lr_scheduler_type warmup_steps warmup_ratio num_cycles lr_end power weight_decay adam_beta1
    adam_beta2 adam_epsilon max_grad_norm lora_dropout lora_plus_scale load_best_model_at_end
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Saved:
    """A checkpoint or final adapter that has been opened and checked."""

    folder: Path
    adapter: Adapter

    @property
    def training(self) -> dict[str, Any]:
        stored = self.adapter.record["training"]
        stored = stored | {"order": {"optim": "adamw"} | stored["order"]}  # Earlier releases had only AdamW.
        return stored | {part: with_current_keys(stored[part]) for part in ("order", "best") if stored.get(part)}

    @property
    def step(self) -> int:
        return self.training["step"]

    @property
    def learning_rate(self) -> float:
        return self.training.get("learning_rate", self.training["settings"]["learning_rate"])

    @cached_property
    def optimizer_state(self) -> TensorFiles:
        return TensorFiles(self.folder / OPTIMIZER).verified()

    def whitening(self) -> Tensors:
        stored = self.optimizer_state
        check_whitening(stored, module_shapes(self.adapter.factors), self.folder / OPTIMIZER)
        return stored

    def init(self) -> Init:
        return self.adapter.as_init(self.adapter.record["init"])


class Checkpoints:
    def __init__(
        self, plan: TrainingPlan, order: dict[str, object], last_step: int, adjustable: Sequence[str] = ()
    ) -> None:
        """Looks at `output_dir` without changing it.

        `order` holds the values that decide each step's rows, which a resumed checkpoint must share.
        `adjustable` are further config keys that may change on resuming.
        """
        self._plan, self._config, self._output_dir = plan, plan.config, plan.output_dir
        settings = {key: value for key, value in plan.config if key in (*_ADJUSTABLE, *adjustable)}
        order = order | {"optim": plan.config.optim}
        self._training: dict[str, Any] = {"order": order, "settings": settings, "last_step": last_step}
        self.adapter_folder = self._output_dir / "adapter"
        self._named = named_checkpoint(plan.config)
        self._training["origin"] = self._named and str(self._named)
        self._training["reward_code"] = plan.reward_code
        self._training["bf16"] = None if plan.model.device == "cpu" else plan.model.amp_dtype == "bfloat16"
        self._decide()

    def decide_again(self, layout: "Layout") -> None:
        """Another run may have written to `output_dir` before this one locked it. Call it on every rank."""
        with layout.all_or_raise():
            look_again(self.adapter_folder)
            self._decide()
        found = layout.gather((self.resume and self.resume.step, self.is_finished, self._replaces and self.folder.name))
        if len(set(found)) > 1:
            steps = ", ".join(f"step {step or 0} for rank {number}" for number, (step, *_) in enumerate(found))
            raise InputError(f"the hosts see different results to go on from: {steps}. Check their shared storage.")

    def _decide(self) -> None:
        self.is_finished = False
        self.folder = self._output_dir  # The run works here, and moves its results to `output_dir` at its end.
        if not self._config.do_train:
            self.resume = self._find_trained()
        elif interrupted := self._find_interrupted():
            self.resume, self.folder = interrupted, interrupted.folder.parent
        else:
            self.resume = self._find_resume()
            if self._config.overwrite_output_dir:
                self.folder = folder_for_overwriting(self._output_dir)
            elif self.adapter_folder.exists():
                self._check_earlier_result()

    @property
    def _replaces(self) -> bool:
        return self.folder != self._output_dir

    def _find_interrupted(self) -> Saved | None:
        """The last checkpoint of an unfinished run that overwrites, if this is the very same run."""
        keys = ("origin", "last_step", "reward_code")
        for folder in interrupted_overwrites(self._config):
            try:
                saved = _open_for_resuming(folder)
            except InputError as error:
                console.warn(f"this run can't go on from {folder}: {error}")
                continue
            is_alike = all(saved.training.get(key) == self._training[key] for key in keys)
            changes = describe_changes(saved.training["settings"], self._training["settings"])
            if is_alike and not changes and not self._differences(saved):
                return saved
        return None

    def _find_trained(self) -> Saved | None:
        """The weights to evaluate, in a run that doesn't train."""
        finished = [self.adapter_folder] if self.adapter_folder.exists() else []
        folders = [*numbered_checkpoints(self._output_dir).values(), *finished, *filter(None, [self._named])]
        if not folders:
            return None
        saved, request = open_saved(folders[-1]), self._plan.request
        raise_problems(misfits(saved.init(), request.spec, request.modules), f"{saved.folder} doesn't fit this run")
        return saved

    def _find_resume(self) -> Saved | None:
        remedy = "Use a new output_dir, or set overwrite_output_dir to start afresh"
        if (folder := resume_folder(self._plan)) is None:
            return None
        saved = _open_for_resuming(folder)
        # A run that began at a named checkpoint goes on from its own later ones.
        if self._named and self._named != folder.resolve() and saved.training.get("origin") != str(self._named):
            raise InputError(f"resuming from {self._named} would replace {folder}. {remedy}.")
        raise_problems(self._differences(saved), f"{folder} belongs to another run. {remedy}. What differs")
        if saved.step > self._training["last_step"]:
            raise InputError(f"{folder} is already past this run's {self._training['last_step']} steps. {remedy}.")
        return saved

    @property
    def own_step(self) -> int | None:
        """The resumed step, if the results in `output_dir` up to it are this run's."""
        own_folders = [folder.resolve() for folder in (self._output_dir, *replacements(self._output_dir).values())]
        is_own = self.resume and self.resume.folder.resolve().parent in own_folders
        return self.resume.step if self.resume and is_own else None

    def _differences(self, saved: Saved) -> list[str]:
        request, init = self._plan.request, saved.init()
        before, now = saved.training["order"], self._training["order"]
        stored = saved.adapter.record | {"sample": init.manifest.get("sample")}
        if before["data_digest"] != now["data_digest"] and self._plan.is_retokenized(stored):
            before = before | {"data_digest": now["data_digest"]}
        problems = describe_changes(before, now)
        problems += config_changes(saved.adapter.record.get(BASE_CONFIG), self._plan.model.architecture)
        if request.config.init_path is None:
            return problems + request.differences(init)
        problems += misfits(init, request.spec, request.modules)  # The named init may have no digest of the base.
        named = request.find_stored(self.folder / "init", overwrite=False)
        assert named is not None
        start = saved.adapter.start or {}
        same = named.spec == init.spec and _identity(named) == init.manifest and set(named.factors) == set(init.factors)
        if not same or not all(np.allclose(named.factors[name], start[name], atol=1e-2) for name in start):
            problems.append("it started from another init than the one in loraga_init_path")
        return problems

    def _check_earlier_result(self) -> None:
        remedy = "Use a new output_dir, or set overwrite_output_dir to replace it"
        if not (self.adapter_folder / RECORD).exists():
            raise InputError(f"{self.adapter_folder} already exists. {remedy}.")
        earlier = open_saved(self.adapter_folder)
        before, now = earlier.training["last_step"], self._training["last_step"]
        changes = self._differences(earlier)
        if changes or self.resume is None or now <= before:  # Otherwise the run is being extended.
            changes += describe_changes(earlier.training["settings"], self._training["settings"])
            changes += describe_changes({"last_step": before}, {"last_step": now})
            raise_problems(changes, f"{self.adapter_folder} is the result of another run. {remedy}. What differs")
            self.is_finished = True

    def prepare(self) -> None:
        """Make the folder that the run works in. The first process calls it before the init."""
        if not self._replaces:
            return
        console.say(f"The earlier results stay until this run is complete. Meanwhile it writes to {self.folder}.")
        if self.resume and self.resume.folder.parent == self.folder:
            return
        start_replacement(self.folder)
        request, init = self._plan.request, self._output_dir / "init"
        with writing(self.folder):
            if self.resume and self.own_step and self.resume.folder.with_name(METRICS).exists():
                shutil.copyfile(self.resume.folder.with_name(METRICS), self.folder / METRICS)
            if self.resume or not request.sample:
                remove_folder(self.folder / "init")  # This run makes none, so it is another run's.
            elif request.find_stored(init, overwrite=True):
                with staged_folder(self.folder / "init") as staging:
                    shutil.copytree(init, staging, dirs_exist_ok=True)

    def begin(self) -> None:
        """The first process calls it once the run is sure to start."""
        if self.resume:
            console.say(f"Resuming from {self.resume.folder}.")
            console.warn(*describe_changes(self.resume.training["settings"], self._training["settings"]))
        log = self.folder / METRICS
        if self.own_step is None and log.exists() and log.stat().st_size:
            set_aside(log)

    def finish(self) -> None:
        """Put the results in the place of those that they overwrite. The first process calls it last of all."""
        if not self._config.overwrite_output_dir:
            return
        if self._replaces:
            steps = {folder.resolve(): step for step, folder in numbered_checkpoints(self._output_dir).items()}
            finish_replacement(self.folder, keep_until=steps.get(self._named, 0) if self._named else 0)
        if self._plan.request.sample is None and self._plan.request.config.init_path is None:
            remove_folder(self._output_dir / "init")  # The standard init writes no folder that would replace it.
        for folder in replacements(self._output_dir).values():
            remove_folder(folder)

    def save(
        self,
        run: "Run",
        step: int,
        extra: dict[str, Any],
        pieces: Sequence[tuple["Placement", np.ndarray]] = (),
        state: dict[str, Any] | None = None,
        kept_steps: Collection[int] = (),
    ) -> None:
        """Write `checkpoint-<step>/` or, without the trainer's `state`, the final `adapter/`. Call it on every rank.

        `pieces` are this process's parts of the further tensors that resuming needs.
        `extra` goes into the record's "training". The checkpoints of `kept_steps` stay, whatever `save_total_limit`.
        """
        from loraga.adapter.layers import applied_init
        from loraga.adapter.live import collect_adapter, write_adapter
        from loraga.parallel.assemble import assemble

        layout, init = run.layout, applied_init(run.model)
        assert init is not None
        folder = self.folder / (f"checkpoint-{step}" if state else "adapter")
        adapter = collect_adapter(run.model, layout, folder)
        moments = assemble(pieces, layout, folder) if state else {}
        identity = _identity(init) or self._plan.request.manifest()
        record = {"init": identity, "training": self._training | {"step": step} | extra}
        record[BASE_CONFIG] = self._plan.model.architecture.config
        record[DATA_SOURCE] = self._plan.data_source
        tokenizer = self._config.tokenizer_name_or_path
        record["prompting"] = self._plan.encoder.record() | {"tokenizer": tokenizer and portable_name(tokenizer)}
        record["prompting"] |= {"src_field": self._config.src_field, "tgt_field": self._config.tgt_field}
        with layout.all_or_raise():
            if layout.is_first:
                with staged_folder(folder) as staging:
                    write_adapter(replace(adapter, record=record), run.model, staging)
                    if state:
                        write_tensors(staging / OPTIMIZER, moments)
                        write_json(staging / TRAINER_STATE, state)
                    if not self._replaces:  # There it can only be this run's own, from before a crash.
                        set_aside(folder)
                if state:
                    self._prune(kept_steps)

    def _prune(self, kept_steps: Collection[int]) -> None:
        if limit := self._config.save_total_limit:
            for step, folder in list(numbered_checkpoints(self.folder).items())[:-limit]:
                if step not in kept_steps:
                    remove_folder(folder)

    def remove_after(self, step: int) -> None:
        """Remove the checkpoints that this run wrote on its way to diverging. The first process calls it."""
        for later, folder in numbered_checkpoints(self.folder).items():
            if later > step:
                remove_folder(folder)

    def open_step(self, step: int) -> Saved:
        name = f"checkpoint-{step}"
        here = self.folder / name
        look_again(here / RECORD)
        return open_saved(here if here.exists() or self._named is None else self._named.parent / name)


def resume_folder(plan: TrainingPlan) -> Path | None:
    """The newest checkpoint in `output_dir`, or else the one that the config names."""
    own = None if plan.config.overwrite_output_dir else newest_checkpoint(plan.output_dir)
    return own or named_checkpoint(plan.config)


def _open_for_resuming(folder: Path) -> Saved:
    """A damaged file is refused here, before any weights load."""
    saved = open_saved(folder)
    saved.optimizer_state  # noqa: B018
    read_json(folder / TRAINER_STATE)
    return saved


def open_saved(folder: Path) -> Saved:
    if not (folder / RECORD).is_file():
        kind = (
            "an init: name it in loraga_init_path"
            if (folder / MANIFEST).exists()
            else f"no checkpoint: it has no {RECORD}"
        )
        raise InputError(f"{folder} is {kind}")
    adapter = Adapter.load(folder)
    if "training" not in adapter.record or "init" not in adapter.record:
        raise InputError(f"{folder} was not written by a training run. Move it away or use a new output_dir.")
    return Saved(folder, adapter)


def _identity(init: Init) -> dict[str, Any]:
    keys = ("format_version", "base", "settings", "sample", DATA_SOURCE)
    return {key: init.manifest[key] for key in keys if key in init.manifest}
