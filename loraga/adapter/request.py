"""The init that a run asks for, and whether a stored one is that init."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from loraga.adapter.files import LORA_CONFIG, RECORD, Adapter, Init, module_shapes
from loraga.adapter.records import DataSource, InitRecord, SampleRecord, Spec, describe_changes
from loraga.config.method import LoRAGAConfig, default_gammas
from loraga.data.batches.rows import Sample
from loraga.errors import InputError, abbreviate, raise_problems
from loraga.families import config_changes
from loraga.spec.architecture import Architecture
from loraga.tensor_file import Shape


@dataclass(frozen=True)
class InitRequest:
    spec: Spec
    modules: dict[str, Shape]
    config: LoRAGAConfig
    seed: int
    sample: Sample | None  # It is None where nothing is to be estimated.
    origin: dict[str, Any] = field(default_factory=dict)  # A stored init must match these further settings.
    shown: dict[str, Any] = field(default_factory=dict)  # These further keys of the `InitRecord` are not compared.
    # It tells whether a stored sample differs only because another release tokenized it.
    is_retokenized: Callable[[DataSource | None, SampleRecord], bool] = lambda source, sample: False
    architecture: Architecture | None = None  # A script's own model has none.
    code: str | None = None  # This is the digest of the user's code behind the gradient: a reward, or a script's loss.
    measures_curvature: bool = False  # The whitened optimizer needs it. A stored init that lacks it is still used.
    keep_other_text: float | None = None  # The whitening gives other text this weight. With None, any will do.

    def __post_init__(self) -> None:
        if self.sample is not None:
            raise_problems(self.config.rank_problems(self.spec.lora_rank))

    def record(self) -> InitRecord:
        record = self.spec.record() | self.shown
        record["settings"].update(self.origin, seed=self.seed)
        if self.sample is not None:
            record["settings"] |= self.config.recorded(self.spec.lora_rank)
            if self.keep_other_text:
                record["settings"]["keep_other_text"] = self.keep_other_text
            record["sample"] = self.sample.record()
        if self.code is not None:
            record["code"] = self.code
        return InitRecord.model_validate(record)

    def find_stored(self, folder: Path, *, overwrite: bool) -> Init | None:
        """The stored init to use, or None if one has to be made in `folder`."""
        if self.config.init_path is not None:
            return self.named_init()
        if not folder.exists():
            return None
        try:
            init = self._load(folder)
            raise_problems(
                self.differences(init),
                f"{folder} holds another init. Use a new output_dir, set overwrite_output_dir to replace it, "
                "or name it in loraga_init_path to use it anyway. What differs",
            )
        except InputError:
            if not overwrite:
                raise
            _refuse_to_orphan(folder)
            return None
        return self.with_base_digest(init)

    def named_init(self) -> Init:
        """The init in `loraga_init_path`. It only has to fit the model, whatever it was estimated on."""
        folder = Path(str(self.config.init_path)).expanduser()
        if not folder.is_dir():
            raise InputError(f"loraga_init_path: the folder {self.config.init_path} does not exist")
        init = self._load(folder)
        raise_problems(misfits(init, self.spec, self.modules), f"the init in {init.path} doesn't fit this run")
        return self.with_base_digest(init)

    def _load(self, folder: Path) -> Init:
        """An init that was made for an automatic rate serves any default γ, since γ only scales its factors."""
        init, method, gamma = Init.load(folder), self.config.method, self.config.stable_gamma
        assert init.record is not None and gamma is not None
        settings = init.record.settings
        is_wanted_at_default = settings.lora_init == method and gamma in default_gammas(method)
        if not (is_wanted_at_default and init.record.gamma_for_auto_rate and settings.loraga_stable_gamma):
            return init
        scale = math.sqrt(settings.loraga_stable_gamma / gamma) if settings.loraga_scale == "stable" else 1.0
        settings = settings.model_copy(update={"loraga_stable_gamma": float(gamma)})
        factors = {name: scale * factor for name, factor in init.factors.items()}
        return replace(init, factors=factors, record=init.record.model_copy(update={"settings": settings}))

    def with_base_digest(self, init: Init) -> Init:
        """What is trained from a fitting init records the digest of its base, even if that init has none."""
        return replace(init, spec=replace(init.spec, base_digest=self.spec.base_digest))

    def differences(self, init: Init) -> list[str]:
        """Why a stored init, or the start of a checkpoint, is not the one that is asked for."""
        assert init.record is not None
        stored, wanted = init.record, self.record()
        problems = misfits(init, self.spec, self.modules)
        if self.architecture:
            problems += config_changes(stored.base_config, self.architecture)
        settings = wanted.settings.stored()
        del settings["lora_rank"], settings["lora_alpha"], settings["rslora"]  # `misfits` has compared their effect.
        settings.pop("keep_other_text", None)  # It counts only for a whitening that is stored and wanted.
        problems += describe_changes(stored.settings.stored(), settings)
        if init.whitening is not None and self.keep_other_text is not None:
            stored_weight = {"keep_other_text": stored.settings.keep_other_text}
            problems += describe_changes(stored_weight, {"keep_other_text": self.keep_other_text})
        if stored.code and wanted.code and stored.code != wanted.code:
            problems.append("the code of the reward or the loss has changed, or a setting that this code reads")
        before, now = stored.sample, wanted.sample
        if before and now and before.digest != now.digest and not self.is_retokenized(stored.data_source, before):
            problems.append(
                f"the sampled tokens differ ({len(before.rows)} rows with {before.tokens} tokens then, "
                f"{len(now.rows)} with {now.tokens} now): the data, its templates and lengths, dataset_weights, "
                "seed or loraga_init_samples changed"
            )
        return problems


def _refuse_to_orphan(folder: Path) -> None:
    """A stock Trainer's checkpoints resume only after the init that their run began with."""
    saves = [path.parent for path in sorted(folder.parent.glob(f"checkpoint-*/{LORA_CONFIG}"))]
    if dependent := [save.name for save in saves if not (save / RECORD).exists()]:
        raise InputError(
            f"{folder} can't be replaced, because {abbreviate(dependent)} beside it can't be resumed without it. "
            "Use a new output_dir, or remove them first."
        )


def misfits(init: Init | Adapter, spec: Spec, modules: dict[str, Shape]) -> list[str]:
    """Why `init` can't be applied to the model that `spec` and `modules` describe."""
    stored, stored_modules = init.spec, module_shapes(init.factors)
    problems = []
    if not stored.has_same_base(spec):
        problems.append(
            f"the base model has other weights (another fingerprint) than the one it was made for, {stored.base_name}"
        )
    if stored.base_quantization != spec.base_quantization:
        before, now = stored.base_quantization, spec.base_quantization
        problems.append(f"the base's quantization (weight_quantize_algo) was {before} and is now {now}")
    if stored.lora_rank != spec.lora_rank:
        problems.append(f"lora_rank was {stored.lora_rank} and is now {spec.lora_rank}")
    elif not math.isclose(stored.scaling, spec.scaling):
        problems.append(
            f"the scale s was {stored.scaling:.6g} (lora_alpha {stored.lora_alpha:g}, rslora {stored.rslora}) "
            f"and is now {spec.scaling:.6g} (lora_alpha {spec.lora_alpha:g}, rslora {spec.rslora})"
        )
    cause = "target_modules, fuse_attention_qkv or fuse_attention_ffn changed"
    if lacking := [name for name in modules if stored_modules.get(name) != modules[name]]:
        problems.append(f"{cause}: it has no factors for {abbreviate(lacking)}")
    elif extra := [name for name in stored_modules if name not in modules]:
        problems.append(f"{cause}: it also has factors for {abbreviate(extra)}")
    return problems
