"""Everything about a run that is known, and checked, before any weights load."""

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from loraga import __version__, console
from loraga.adapter.files import Init, factors_digest
from loraga.adapter.records import DataSource, Prompting, SampleRecord
from loraga.adapter.request import InitRequest
from loraga.adapter.token_rows import TokenRows
from loraga.base.cache import converted
from loraga.base.checkpoint import Checkpoint
from loraga.base.hub import locate, portable_name
from loraga.config.method import Estimator
from loraga.config.rates import RunSize
from loraga.config.schema import RunConfig
from loraga.config.unused import unused_keys
from loraga.data.batches.rows import Sample
from loraga.data.tokens.encoder import pieces_of
from loraga.errors import InputError, raise_problems
from loraga.job.data import RunData
from loraga.job.devices import choose_device, process_memory, with_device_defaults
from loraga.job.earlier import EarlierResults
from loraga.job.memory import choose_estimator
from loraga.job.model_plan import ModelPlan, identify
from loraga.job.starting_adapter import StartingAdapter
from loraga.rollout.interface import EngineModel
from loraga.spec.names import has_routed_expert

# Hosts may differ in these. Where one names a file, its content is compared instead.
_PER_HOST_KEYS = set(
    """
    model_name_or_path revision tokenizer_name_or_path chat_template dataset_name_or_path eval_dataset_name_or_path
    dataset_encoding output_dir resume_from_checkpoint loraga_init_path init_adapter_path logging_dir run_name device
    rollout_device rollout_url teacher_model_name_or_path teacher_revision teacher_chat_template teacher_url
    disable_tqdm verbose
    """.split()  # noqa: SIM905
)
# By default the sample is this share of the rows that the run trains on. The whitening needs enough rows and tokens
# all the same. The rate's trial needs labels, and so does the last layer's gradient, which has a direction for each.
_SHARE_OF_RUN, _FEWEST_ROWS, _FEWEST_TOKENS, _FEWEST_LABELS, _LABELS_PER_RANK = 1 / 20, 16, 768, 144, 16
_CONFIG_METADATA_KEYS = {"_name_or_path", "transformers_version", "paddlenlp_version"}
TOKENS_CHANGED = (
    "this release reads some of the data more faithfully, so its tokens have changed since these results were "
    "stored. The run goes on with the new tokens."
)
_UNCHECKED = " They hold too little to show that the data itself is the same. If it is not, use a new output_dir."


class Plan:
    """Settles the config, opens the data and the model's files, and says which init the run needs."""

    needs_answers = True
    for_reward: tuple[str, ...] = ()  # A reward takes a row's values of these names.

    def __init__(self, config: RunConfig) -> None:
        self.notes: list[str] = []  # `announce` prints these as warnings, and then the hints.
        self.hints: list[str] = []
        self.output_dir = _checked_output_dir(config)
        self.earlier = EarlierResults(config)
        device = choose_device(config)
        resumed = self.earlier.path and self.earlier.path.parent
        self.config, self.start = StartingAdapter.open(self._settle_defaults(config, device), resumed)
        self.model = ModelPlan.make(self.config, device, self.start)
        self._open_data()
        self._draw_sample()
        self._open_weights()
        self.request = self._request_init()
        is_sharded = self.model.degrees.sharding > 1
        self.notes += unused_keys(config, is_sharded=is_sharded, estimator=self.request.config.estimator)

    def _settle_defaults(self, config: RunConfig, device: str) -> RunConfig:
        """The config with the defaults that depend on the result which this run continues, and on the device."""
        kept = self.earlier.kept_keys(device)
        if kept:
            listed = ", ".join(f"{key}: {value}" for key, value in kept.items())
            self.hints.append(f"this run keeps {listed} from {self.earlier.path}, which it goes on from.")
        return with_device_defaults(config.with_keys(**kept), device)

    def _open_data(self) -> None:
        config = self.config
        self.data = RunData(config, needs_answers=self.needs_answers, for_reward=self.for_reward)
        self.data.open(self.model.architecture, self.earlier)
        self.encoder, self.train_data = self.data.encoder, self.data.train
        self.notes += self.data.notes()
        self.hints += self.train_data.column_hints
        # Whatever the run stores says in these two ways where its tokens came from.
        self.data_source = DataSource(version=__version__, digest=self.data.source_digest)
        tokenizer = config.tokenizer_name_or_path and portable_name(config.tokenizer_name_or_path)
        self.prompting = Prompting(
            **self.encoder.record(), tokenizer=tokenizer, src_field=config.src_field, tgt_field=config.tgt_field
        )

    def _draw_sample(self) -> None:
        """The init's gradient, an automatic learning rate and the whitening are all measured on one sample."""
        config, replicas = self.config, self.model.degrees.replicas
        self.sample_size = config.loraga_config().sample_size(config.per_device_train_batch_size, replicas)
        tuning_needs_sample = self.needs_answers and (config.learning_rate == "auto" or config.optim != "adamw")
        self._sample: Sample | None = None
        self.sample_notes: list[str] = []
        if config.estimates or tuning_needs_sample:
            self._sample, self.sample_notes = self._draw_rows()

    def _draw_rows(self) -> tuple[Sample, list[str]]:
        """Unless the config gives the sample's size, that of an earlier result stands, or else it follows the run."""
        config = self.config
        if config.loraga_init_iters or "loraga_init_samples" in config.model_fields_set:
            return self.train_data.sample(self.sample_size, config.seed)
        stored = self.earlier.sample()
        sample, notes = self.train_data.sample(max(self.sample_size, len(stored.rows) if stored else 0), config.seed)
        return sample.part(slice(len(stored.rows) if stored else self._rows_worth_reading(sample))), notes

    def _rows_worth_reading(self, sample: Sample) -> int:
        """A short run takes only the first rows, so that its init pays for itself."""
        config, size = self.config, self._size_of_run(sample)
        # The gradient of a reward or a preference is noisy. An expert or a source has only its share of the sample.
        if config.imitation != "all" or has_routed_expert(self.model.targets) or config.dataset_weights:
            return len(sample.rows)
        labels = max(_FEWEST_LABELS, _LABELS_PER_RANK * config.lora_rank)
        enough = max(_FEWEST_ROWS, sample.rows_holding(tokens=_FEWEST_TOKENS, labels=labels))
        return max(enough, math.ceil(size.rows * size.steps * _SHARE_OF_RUN))

    def _open_weights(self) -> None:
        """Check the files against config.json. `convert_model` later makes them ready for loading."""
        self.base_folder = locate(self.config.model_name_or_path, revision=self.config.revision)
        self._weights = Checkpoint(self.base_folder, algorithm=self.config.weight_quantize_algo)
        self._is_converted = False
        self.model = replace(self.model, quantized=self._weights.schemes)
        if self.model.quantized and self._weights.files[0].suffix == ".pdparams":
            self.notes.append("a .pdparams model is read whole, in floats. Save it as safetensors to avoid that.")

    def _request_init(self) -> InitRequest:
        config = self.config
        spec = identify(self._weights, config)
        if self.start:
            self.start = self.start.on_base(spec)
            self.notes += self.start.notes + self._other_prompts(self.start)
            spec = self.start.adapter.spec
        loraga_config = config.loraga_config()
        if config.loraga_estimator == "auto" and config.estimates:
            loraga_config = replace(loraga_config, estimator=self.earlier.estimator() or self._estimator_that_fits())
        if self.model.quantized:
            loraga_config = replace(loraga_config, keep_base=True)

        sample = self._sample if config.estimates else None
        shown: dict[str, Any] = {
            "base_config": self.model.architecture.config,
            "data_source": self.data_source,
            "prompting": {"date": self.prompting.date},
        }
        if config.has_auto_rate_gamma:
            shown["gamma_for_auto_rate"] = True
        if sample:
            shown["example"] = pieces_of(min(sample.rows[:8], key=lambda row: row.size), self.encoder.tokenizer)
        return InitRequest(
            spec,
            self.model.targets,
            loraga_config,
            config.seed,
            sample,
            shown=shown,
            is_retokenized=self.is_retokenized,
            architecture=self.model.architecture,
            measures_curvature=config.optim == "whitened",
            keep_other_text=config.other_text_weight,
        )

    def _other_prompts(self, start: StartingAdapter) -> list[str]:
        trained = start.adapter.prompting
        keys = trained.other_templates(self.prompting) if trained else []
        return [f"{start.folder} was trained with another {key} than this run's" for key in keys]

    def _estimator_that_fits(self) -> Estimator:
        memory = process_memory(self.model.device, self.model.degrees.processes)
        estimator = choose_estimator(self.model, memory)
        if estimator == "sketch":
            room = console.byte_size(memory)
            self.hints.append(f"the init takes a sketch, as the exact gradient wouldn't fit into a process's {room}.")
        return estimator

    # What a run takes from its plan

    def convert_model(self) -> Checkpoint:
        """The weights in the form that ranks load. A model is converted into the cache once, which can take minutes."""
        if not self._is_converted:
            fingerprint = str(self.request.spec.base_fingerprint)
            self._weights = converted(self._weights, fingerprint, hide_progress=self.config.disable_tqdm)
            self._is_converted = True
        return self._weights

    def engine_model(self) -> EngineModel:
        flash_attention = self.config.use_flash_attention is not False
        return EngineModel(self.convert_model(), self.model.weight_dtype, self.model.fusion, flash_attention)

    def sample(self) -> Sample:
        """The rows on which the learning rate and the whitening are measured, whatever the init."""
        assert self._sample is not None
        return self._sample

    @property
    def run_size(self) -> RunSize:
        return self._size_of_run(self.sample())

    def _size_of_run(self, sample: Sample) -> RunSize:
        """It is estimated from the sample, so that `loraga.init` needn't tokenize all rows."""
        config = self.config
        rows = config.per_device_train_batch_size * config.gradient_accumulation_steps * self.model.degrees.replicas
        if config.zero_padding:
            rows *= max(1, config.max_length * len(sample.rows) // sum(row.size for row in sample.rows))
        all_rows = len(self.train_data) * sample.rows_per_example
        steps = config.max_steps if config.max_steps > 0 else config.num_train_epochs * math.ceil(all_rows / rows)
        return RunSize(min(rows, all_rows), steps, config.adjusts_policy)

    @property
    def inherited_rows(self) -> TokenRows | None:
        return self.start.adapter.rows if self.start else None

    @property
    def evaluates(self) -> bool:
        return self.data.has_held_out and self.config.do_eval is not False

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self.encoder.stop_ids(self.model.architecture.config)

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
        if self.start:
            console.say(f"It goes on from the adapter in {self.start.folder}.")
        console.hint(*self.hints)

    # Comparing the plan with other hosts' plans, and with stored results

    def facts(self) -> dict[str, Any]:
        """What all hosts of a job must have in common, each under the name that a message gives it."""
        facts = {"the version of loraga": __version__} | self.config.model_dump(mode="json", exclude=_PER_HOST_KEYS)
        model = self.model.architecture.config
        facts |= {f"{key} in the model's config.json": model[key] for key in model if key not in _CONFIG_METADATA_KEYS}
        facts["the device"] = self.model.device
        facts["the choice of loraga_estimator"] = self.request.config.estimator
        facts["the digest of the model's weights"] = str(self.request.spec.base_digest)[:16]
        facts["the date that the chat template prints"] = self.prompting.date
        facts["the number of training rows"] = len(self.train_data)
        facts["the digest of the sampled tokens"] = self._sample and self._sample.record()["digest"][:16]
        if self.config.loraga_init_path:
            facts["the digest of loraga_init_path"] = factors_digest(Init.load(self.config.loraga_init_path).factors)
        return facts

    def is_retokenized(
        self, source: DataSource | None, sample: SampleRecord | None, prompting: Prompting | None = None
    ) -> bool:
        """Whether a stored result has other tokens than this run only because another release made them.

        The arguments are what that result says of its data. If the answer is yes, the user is told.
        """
        if source:
            is_same = source.digest == self.data_source.digest and source.version != self.data_source.version
        else:
            has_same_templates = prompting is None or not prompting.other_templates(self.prompting)
            is_same = self.train_data.has_text and has_same_templates and self._draws_alike(sample)
        note = TOKENS_CHANGED if source else TOKENS_CHANGED + _UNCHECKED
        if is_same and note not in self.notes:
            self.notes.append(note)
        return is_same

    def _draws_alike(self, sample: SampleRecord | None) -> bool:
        """The positions of a sample's rows follow from the seed and the number of rows, so most must be the same."""
        if not sample or not self._sample or self.config.eval_split:  # The split itself may have changed.
            return True
        then, now = list(dict.fromkeys(sample.rows)), list(dict.fromkeys(self._sample.indices))
        common = set(then) & set(now)
        is_in_order = [row for row in then if row in common] == [row for row in now if row in common]
        return is_in_order and 2 * len(common) >= min(len(then), len(now)) > 0


def _checked_output_dir(config: RunConfig) -> Path:
    missing = [key for key in ("dataset_name_or_path", "output_dir") if getattr(config, key) is None]
    raise_problems([f"{key} is required: {config.meaning(key)}" for key in missing], "invalid config")
    folder = Path(str(config.output_dir)).expanduser()
    for path in (folder, *folder.parents):
        if path.is_file():
            raise InputError(f"output_dir: {path} is a file, not a folder")
    return folder
