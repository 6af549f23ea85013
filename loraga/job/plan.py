"""Everything about a run that is known, and checked, before any weights load."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loraga import __version__, console
from loraga.adapter.files import BASE_CONFIG, Init, Spec, factors_digest
from loraga.adapter.request import FOR_AUTO_RATE, InitRequest
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate, portable_name
from loraga.base.identity import checkpoint_digests, checkpoint_fingerprint
from loraga.config.rates import RunSize
from loraga.config.schema import RunConfig
from loraga.config.unused import unused_keys
from loraga.data.batches.rows import Sample
from loraga.data.dataset import Dataset
from loraga.data.files.row_file import every_time
from loraga.data.tokens.encoder import pieces_of
from loraga.errors import InputError, raise_problems
from loraga.job.data import RunData
from loraga.job.devices import choose_device, has_bfloat16, process_memory
from loraga.job.earlier import continued_record, kept_keys, stored_estimator
from loraga.job.memory import choose_estimator
from loraga.job.model_plan import ModelPlan
from loraga.launch.sharing import HostShare
from loraga.rollout.interface import EngineModel

# Hosts may differ in these. Where one names a file, its content is compared instead.
_PER_HOST_KEYS = set(
    """
    model_name_or_path revision tokenizer_name_or_path chat_template dataset_name_or_path eval_dataset_name_or_path
    dataset_encoding output_dir resume_from_checkpoint loraga_init_path init_adapter_path logging_dir run_name device
    rollout_device rollout_url disable_tqdm verbose
    """.split()  # noqa: SIM905
)
_CONFIG_METADATA_KEYS = {"_name_or_path", "transformers_version", "paddlenlp_version"}
DATA_SOURCE = "data_source"  # Under this key, a result says from which rows, and by which release, its tokens came.
TOKENS_CHANGED = (
    "this release reads some of the data more faithfully, so its tokens have changed since these results were "
    "stored. The run goes on with the new tokens."
)
_UNCHECKED = " They hold too little to show that the data itself is the same. If it is not, use a new output_dir."


class Plan:
    """A `ModelPlan` with the run's files opened and checked."""

    needs_answers = True
    for_reward: tuple[str, ...] = ()  # A reward takes a row's values of these names.

    def __init__(self, config: RunConfig, share: HostShare | None = None) -> None:
        """With a `share`, the processes of a host read and tokenize the data once between them."""
        missing = [key for key in ("dataset_name_or_path", "output_dir") if getattr(config, key) is None]
        raise_problems([f"{key} is required: {config.meaning(key)}" for key in missing], "invalid config")
        self.output_dir = Path(str(config.output_dir)).expanduser()
        if blocker := next((path for path in (self.output_dir, *self.output_dir.parents) if path.is_file()), None):
            raise InputError(f"output_dir: {blocker} is a file, not a folder")
        given, device = config, choose_device(config)
        kept = kept_keys(given, device)
        config = config.with_keys(**kept)
        if config.bf16 is None and device != "cpu" and not has_bfloat16(device):
            config = config.with_keys(bf16=False)
        self.config, self.share = config, share
        self.data = RunData(
            config, needs_answers=self.needs_answers, for_reward=self.for_reward, once=share or every_time
        )
        self.model = ModelPlan.make(config, device)
        self.data.open(self.model.architecture)
        self.encoder, self.train_data = self.data.encoder, self.data.train
        self.notes = self.data.notes()  # `announce` prints these as warnings, and then the hints.
        self.hints = list(self.train_data.column_hints)
        if kept:
            listed = ", ".join(f"{key}: {value}" for key, value in kept.items())
            self.hints.append(f"this run keeps {listed} from {continued_record(config)}, which it goes on from.")
        self.data_source = {"version": __version__, "digest": self.data.source_digest}

        loraga_config = config.loraga_config()
        self.sample_size = loraga_config.sample_size(config.per_device_train_batch_size, self.model.degrees.replicas)
        tuning_needs_sample = self.needs_answers and (config.learning_rate == "auto" or config.optim != "adamw")
        needs_sample = config.estimates or tuning_needs_sample
        self._drawn: Sample | None
        self._drawn, self.sample_notes = self._sample(self.train_data) if needs_sample else (None, [])
        sample = self._drawn if config.estimates else None
        self.base_folder = locate(config.model_name_or_path, revision=config.revision)
        self._source = Checkpoint(self.base_folder, algorithm=config.weight_quantize_algo)
        self.model = replace(self.model, quantized=self._source.schemes)
        if config.loraga_estimator == "auto" and config.estimates:
            loraga_config = replace(loraga_config, estimator=self._estimator())
        is_sharded = self.model.degrees.sharding > 1
        self.notes += unused_keys(given, is_sharded=is_sharded, estimator=loraga_config.estimator)
        if self.model.quantized:
            loraga_config = replace(loraga_config, keep_base=True)
            if self._source.files[0].suffix == ".pdparams":
                self.notes.append("a .pdparams model is read whole, in floats. Save it as safetensors to avoid that.")
        fingerprint = checkpoint_fingerprint(self._source)
        digest = checkpoint_digests(self._source, fingerprint, hide_progress=config.disable_tqdm).rounded
        base = (portable_name(config.model_name_or_path), fingerprint)
        spec = Spec(*base, config.lora_init, config.lora_rank, config.alpha, config.rslora)
        spec = replace(spec, base_digest=digest, base_quantization=self._source.quantization)
        if config.revision:  # The Hub's cache names a model's folder after its commit.
            spec = replace(spec, base_revision=self._source.folder.name)
        architecture = self.model.architecture
        shown: dict[str, Any] = {"prompting": {"date": self.encoder.record()["date"]}, BASE_CONFIG: architecture.config}
        shown[DATA_SOURCE] = self.data_source
        if config.has_auto_rate_gamma:
            shown[FOR_AUTO_RATE] = True
        if sample:
            shown["example"] = pieces_of(min(sample.rows[:8], key=lambda row: row.size), self.encoder.tokenizer)
        self.request = InitRequest(
            spec,
            self.model.targets,
            loraga_config,
            config.seed,
            sample,
            shown=shown,
            is_retokenized=self.is_retokenized,
            architecture=architecture,
            measures_curvature=config.optim == "whitened",
        )

    def _estimator(self) -> Any:
        """That of the init which this run goes on from, or else the one for which there is room."""
        if stored := stored_estimator(self.config):
            return stored
        memory = process_memory(self.model.device, self.model.degrees.processes)
        estimator = choose_estimator(self.model, memory)
        if estimator == "sketch":
            room = console.byte_size(memory)
            self.hints.append(f"the init takes a sketch, as the exact gradient wouldn't fit into a process's {room}.")
        return estimator

    def _sample(self, data: Dataset) -> tuple[Sample, list[str]]:
        """The rows to estimate on."""
        return data.sample(self.sample_size, self.config.seed)

    def sample(self) -> Sample:
        """The rows on which the learning rate and the whitening are measured, whatever the init."""
        assert self._drawn is not None
        return self._drawn

    @property
    def run_size(self) -> RunSize:
        """The run's size, estimated from the sample so that `loraga.init` needn't tokenize all rows."""
        config, sample = self.config, self.sample()
        rows = config.per_device_train_batch_size * config.gradient_accumulation_steps * self.model.degrees.replicas
        if config.zero_padding:
            rows *= max(1, config.max_length * len(sample.rows) // sum(row.size for row in sample.rows))
        all_rows = len(self.train_data) * sample.rows_per_example
        steps = config.max_steps if config.max_steps > 0 else config.num_train_epochs * math.ceil(all_rows / rows)
        return RunSize(min(rows, all_rows), steps)

    def is_retokenized(self, stored: Mapping[str, Any]) -> bool:
        """Whether a stored result has other tokens than this run only because another release made them.

        `stored` is a manifest or a record, with its init's "sample". If so, the user is told.
        """
        if source := stored.get(DATA_SOURCE):
            is_same = source["digest"] == self.data_source["digest"] and source["version"] != __version__
            note = TOKENS_CHANGED
        else:
            then, now = stored.get("prompting", {}), self.encoder.record()
            # The first release stored no date, and chose among a model's chat templates in another way.
            keys = ["prompt_template", "chat_template"] if "date" in then else ["prompt_template"]
            has_same_template = all(then.get(key, now[key]) == now[key] for key in keys)
            is_same = self.train_data.has_text and has_same_template and self._draws_alike(stored.get("sample"))
            note = TOKENS_CHANGED + _UNCHECKED
        if is_same and note not in self.notes:
            self.notes.append(note)
        return is_same

    def _draws_alike(self, sample: Mapping[str, Any] | None) -> bool:
        """The positions of a sample's rows follow from the seed and the number of rows, so most must be the same."""
        if not sample or not self._drawn or self.config.eval_split:  # The split itself may have changed.
            return True
        then, now = (list(dict.fromkeys(rows)) for rows in (sample["rows"], self._drawn.indices))
        common = set(then) & set(now)
        is_in_order = [row for row in then if row in common] == [row for row in now if row in common]
        return is_in_order and 2 * len(common) >= min(len(then), len(now)) > 0

    @property
    def evaluates(self) -> bool:
        return self.data.has_held_out and self.config.do_eval is not False

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self.encoder.stop_ids(self.model.architecture.config)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The weights to load, converted on first use."""
        fingerprint = str(self.request.spec.base_fingerprint)
        checkpoint = converted(self._source, fingerprint, hide_progress=self.config.disable_tqdm)
        del self._source
        return checkpoint

    @property
    def engine_model(self) -> EngineModel:
        return EngineModel(self.checkpoint, self.model.weight_dtype, self.model.fusion)

    def facts(self) -> dict[str, Any]:
        """What all hosts of a job must have in common, each under the name that a message gives it."""
        facts = {"the version of loraga": __version__} | self.config.model_dump(mode="json", exclude=_PER_HOST_KEYS)
        model = self.model.architecture.config
        facts |= {f"{key} in the model's config.json": model[key] for key in model if key not in _CONFIG_METADATA_KEYS}
        facts["the device"] = self.model.device
        facts["the choice of loraga_estimator"] = self.request.config.estimator
        facts["the digest of the model's weights"] = str(self.request.spec.base_digest)[:16]
        facts["the date that the chat template prints"] = self.encoder.record()["date"]
        facts["the number of training rows"] = len(self.train_data)
        facts["the digest of the sampled tokens"] = self._drawn and self._drawn.record()["digest"][:16]
        if self.config.loraga_init_path:
            factors = Init.load(self.config.loraga_init_path).factors
            facts["the digest of loraga_init_path"] = factors_digest(factors)
        return facts

    def announce(self) -> None:
        config, model = self.config, self.model
        gpu_only = [key for key in ("bf16", "fp16", "use_flash_attention") if getattr(config, key)]
        if gpu_only and model.device == "cpu":
            console.say(f"On CPU, {' and '.join(gpu_only)} can't be used: this run is plain float32.")
        elif config.use_flash_attention and not model.amp_dtype:
            console.warn("use_flash_attention has no effect without bf16 or fp16.")
        console.warn(*model.architecture.notes, *dict.fromkeys(self.notes))
        place = model.device if model.device == "cpu" else f"{model.device} in {model.amp_dtype or 'float32'}"
        console.say(
            f"{config.model_name_or_path} on {place}, {model.degrees}: {self.request.spec.method} on "
            f"{len(model.targets)} modules, r = {config.lora_rank}, alpha = {config.alpha:g}, "
            f"s = {config.scaling:.4g}{model.quantized_text}"
        )
        console.hint(*self.hints)
