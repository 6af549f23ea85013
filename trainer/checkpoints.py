"""Owns the results in `output_dir`: what to resume, what may be replaced, and saving in any layout.

A checkpoint is an adapter folder with the optimizer's state added. All its tensors are whole, and the
step count is the position in the data, so any layout can continue from it.
"""

import re
from collections.abc import Sequence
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
from loraga.job.plan import Plan
from loraga.storage import look_again, read_json, remove_folder, staged_folder, write_json, writing
from loraga.tensor_file import TensorFiles, write_tensors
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
    def __init__(self, plan: Plan, order: dict[str, object], last_step: int, adjustable: Sequence[str] = ()) -> None:
        """Looks at `output_dir` without changing it.

        `order` holds the values that decide each step's rows, which a resumed checkpoint must share.
        `adjustable` are further config keys that may change on resuming.
        """
        self._plan, self._config, self._folder = plan, plan.config, plan.output_dir
        settings = {key: value for key, value in plan.config if key in (*_ADJUSTABLE, *adjustable)}
        order = order | {"optim": plan.config.optim}
        self._training: dict[str, Any] = {"order": order, "settings": settings, "last_step": last_step}
        self.adapter_folder = self._folder / "adapter"
        self._named = _named_folder(plan)
        self._training["origin"] = self._named and str(self._named)
        self._decide()

    def decide_again(self, layout: "Layout") -> None:
        """Another run may have written to `output_dir` before this one locked it. Call it on every rank."""
        with layout.all_or_raise():
            look_again(self.adapter_folder)
            self._decide()
        found = layout.gather((self.resume and self.resume.step, self.is_finished))
        if len(set(found)) > 1:
            steps = ", ".join(f"step {step or 0} for rank {number}" for number, (step, _) in enumerate(found))
            raise InputError(f"the hosts see different results to go on from: {steps}. Check their shared storage.")

    def _decide(self) -> None:
        self.is_finished = False
        self.resume = self._find_resume() if self._config.do_train else self._find_trained()
        if self._config.do_train and self.adapter_folder.exists() and not self._config.overwrite_output_dir:
            self._check_earlier_result()

    def _find_trained(self) -> Saved | None:
        """The weights to evaluate, in a run that doesn't train."""
        finished = [self.adapter_folder] if self.adapter_folder.exists() else []
        folders = [*_numbered(self._folder).values(), *finished, *filter(None, [self._named])]
        if not folders:
            return None
        saved, request = open_saved(folders[-1]), self._plan.request
        raise_problems(misfits(saved.init(), request.spec, request.modules), f"{saved.folder} doesn't fit this run")
        return saved

    def _find_resume(self) -> Saved | None:
        remedy = "Use a new output_dir, or set overwrite_output_dir to start afresh"
        if (folder := resume_folder(self._plan)) is None:
            return None
        saved = open_saved(folder)
        # A run that began at a named checkpoint goes on from its own later ones.
        if self._named and self._named != folder.resolve() and saved.training.get("origin") != str(self._named):
            raise InputError(f"resuming from {self._named} would replace {folder}. {remedy}.")
        saved.optimizer_state  # noqa: B018  (A damaged file is refused before any weights load.)
        read_json(folder / TRAINER_STATE)
        raise_problems(self._differences(saved), f"{folder} belongs to another run. {remedy}. What differs")
        if saved.step > self._training["last_step"]:
            raise InputError(f"{folder} is already past this run's {self._training['last_step']} steps. {remedy}.")
        return saved

    @property
    def own_step(self) -> int | None:
        """The resumed step, if the results in `output_dir` up to it are this run's."""
        is_own = self.resume and self.resume.folder.resolve().parent == self._folder.resolve()
        return self.resume.step if self.resume and is_own else None

    def _differences(self, saved: Saved) -> list[str]:
        request, init = self._plan.request, saved.init()
        before, now = saved.training["order"], self._training["order"]
        is_earlier = "date" not in saved.adapter.record.get("prompting", {})  # The first release stored no date.
        if (
            is_earlier
            and before["data_digest"] != now["data_digest"]
            and self._plan.is_earlier_data(before["data_digest"])
        ):
            before = before | {"data_digest": now["data_digest"]}
        problems = describe_changes(before, now)
        problems += config_changes(saved.adapter.record.get(BASE_CONFIG), self._plan.model.architecture)
        if request.config.init_path is None:
            return problems + request.differences(init)
        problems += misfits(init, request.spec, request.modules)  # The named init may have no digest of the base.
        named = request.find_stored(self._folder / "init", overwrite=False)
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

    def begin(self) -> None:
        """Remove what `overwrite_output_dir` replaces. The first process calls it once the run is sure to start."""
        if self.resume:
            console.say(f"Resuming from {self.resume.folder}.")
            console.warn(*describe_changes(self.resume.training["settings"], self._training["settings"]))
        if self._config.overwrite_output_dir:
            remove_folder(self.adapter_folder)
            if self._plan.request.sample is None and self._plan.request.config.init_path is None:
                remove_folder(self._folder / "init")  # The standard init writes no folder that would replace it.
            for step, folder in _numbered(self._folder).items():
                if step > (self.own_step or 0):
                    remove_folder(folder)

    def save(
        self,
        run: "Run",
        step: int,
        extra: dict[str, Any],
        pieces: Sequence[tuple["Placement", np.ndarray]] = (),
        state: dict[str, Any] | None = None,
    ) -> None:
        """Write `checkpoint-<step>/` or, without the trainer's `state`, the final `adapter/`. Call it on every rank.

        `pieces` are this process's parts of the further tensors that resuming needs.
        `extra` goes into the record's "training". Its "best" names a step whose checkpoint must stay.
        """
        from loraga.adapter.layers import applied_init
        from loraga.adapter.live import collect_adapter, write_adapter
        from loraga.parallel.assemble import assemble

        layout, init = run.layout, applied_init(run.model)
        assert init is not None
        folder = self._folder / f"checkpoint-{step}" if state else self.adapter_folder
        adapter = collect_adapter(run.model, layout, folder)
        moments = assemble(pieces, layout, folder) if state else {}
        identity = _identity(init) or self._plan.request.manifest()
        record = {"init": identity, "training": self._training | {"step": step} | extra}
        record[BASE_CONFIG] = self._plan.model.architecture.config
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
                    _set_aside(folder)
                self._prune((extra.get("best") or {}).get("step"))

    def _prune(self, best_step: int | None) -> None:
        if limit := self._config.save_total_limit:
            for step, folder in list(_numbered(self._folder).items())[:-limit]:
                if step != best_step:
                    remove_folder(folder)

    def open_step(self, step: int) -> Saved:
        name = f"checkpoint-{step}"
        here = self._folder / name
        look_again(here / RECORD)
        return open_saved(here if here.exists() or self._named is None else self._named.parent / name)


def resume_folder(plan: Plan) -> Path | None:
    """The newest checkpoint in `output_dir`, or else the one that the config names."""
    own = [] if plan.config.overwrite_output_dir else list(_numbered(plan.output_dir).values())
    return own[-1] if own else _named_folder(plan)


def _named_folder(plan: Plan) -> Path | None:
    named = plan.config.resume_from_checkpoint
    return Path(named).expanduser().resolve() if named else None


def _numbered(folder: Path) -> dict[int, Path]:
    """The complete checkpoints by step, oldest first."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.parent.name) for path in folder.glob(f"*/{RECORD}"))
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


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
    return {key: init.manifest[key] for key in ("format_version", "base", "settings", "sample") if key in init.manifest}


def _set_aside(folder: Path) -> None:
    """Rename what is already at `folder`: the adapter of a run that was extended, or an incomplete checkpoint."""
    if folder.exists():
        names = (folder.with_name(f"{folder.name}.earlier-{number}") for number in range(1, 10**6))
        with writing(folder):
            kept = folder.rename(next(name for name in names if not name.exists()))
        console.say(f"The earlier {folder.name}/ is now {kept}.")
