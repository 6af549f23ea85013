"""What a training run knows, and checks, before any weights load."""

from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from loraga import console
from loraga.adapter.files import RECORD
from loraga.adapter.records import LABELS, Order, RunRecord
from loraga.config.schema import RunConfig
from loraga.data.dataset import Dataset
from loraga.data.mixture import names_in, source_metric
from loraga.data.tokens.stored import Prompts, StoredRows
from loraga.errors import InputError
from loraga.job.data import HELD_OUT
from loraga.job.earlier import numbered_checkpoints
from loraga.job.plan import Plan
from trainer.drift_chats import chat_prompts
from trainer.metrics import METRICS, is_training_log
from trainer.steps import Steps

PREDICTIONS = "predictions.jsonl"
_HOW_TO_HOLD_OUT = "Set eval_split (such as 0.05) or eval_dataset_name_or_path, or put a dev.* file beside train.*."


class TrainingPlan(Plan):
    """A `Plan` with evaluation and prediction added. A subclass sets `steps` and `eval_rows`."""

    headline = "loss"  # This is the metric of the progress bar, the plot and the closing lines.
    reward_code: str | None = None  # This is the digest of a reward function of the user's.
    # These config keys change the result, but a run may change them when it resumes.
    adjustable_keys = """
        learning_rate lr_scheduler_type warmup_steps warmup_ratio num_cycles lr_end power weight_decay adam_beta1
        adam_beta2 adam_epsilon max_grad_norm lora_dropout lora_plus_scale load_best_model_at_end
    """.split()  # noqa: SIM905
    steps: Steps
    eval_rows: StoredRows | None

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._check_evaluation()
        self._check_best_metric()
        self._check_split()
        self._refuse_users_files()
        for logger, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
            if logger in config.report_to and find_spec(package) is None:
                raise InputError(f"report_to: {logger} needs `pip install {package}`")
        # These rows get generated answers: at each evaluation, and at the end.
        self.eval_questions = self._questions(self.data.held_out) if config.eval_with_do_generation else None
        self.test_questions = self._questions(self.data.test) if config.do_predict else None
        self.drift_rows: StoredRows | None = None
        if config.drift_dataset_name_or_path and config.eval_drift:
            self.drift_rows, notes = self.data.other_text().tokenize(hide_progress=config.disable_tqdm)
            self.notes += notes
        self.drift_prompts: list[list[int]] = []
        if self.evaluates and config.eval_drift and self.drift_rows is None:
            self.drift_prompts, notes = chat_prompts(self)
            self.notes += notes

    def _check_evaluation(self) -> None:
        config = self.config
        needs = {
            "do_eval": config.do_eval,
            "do_train: false": not config.do_train and not config.do_predict,
            "load_best_model_at_end": config.load_best_model_at_end,
            "eval_with_do_generation": config.eval_with_do_generation,
            "drift_dataset_name_or_path": config.drift_dataset_name_or_path,
        }
        wanted = [key for key, is_on in needs.items() if is_on]
        if wanted and not self.evaluates:
            remedy = "Set do_eval to true." if self.data.has_held_out else _HOW_TO_HOLD_OUT
            raise InputError(f"{wanted[0]} needs evaluation. {remedy}")
        if not self.data.has_held_out and config.do_eval is None and config.do_train:
            self.hints.append(f"there is no held-out data to show whether training works. {_HOW_TO_HOLD_OUT}")

    @property
    def source_metrics(self) -> dict[str, str]:
        """For each held-out source of a mix, its name and the key of its own headline metric."""
        names = names_in(self.data.held_out) if self.evaluates else []
        return {name: source_metric(name, self.headline) for name in names}

    def _check_best_metric(self) -> None:
        metric = (self.config.metric_for_best_model or "").removeprefix("eval_")
        if not metric.endswith(f"_{self.headline}") or not self.config.do_train:
            return
        known = list(self.source_metrics.values())
        if f"eval_{metric}" not in known:
            remedy = f"Use one of {', '.join([f'eval_{self.headline}', *known])}."
            if not known:
                remedy += " A source has a metric of its own only with dataset_weights and held-out rows."
            raise InputError(f"metric_for_best_model: this run has no eval_{metric}. {remedy}")

    def _check_split(self) -> None:
        """A split of other data, or another split, would score an adapter on rows that it has learned."""
        path, rows = self.output_dir / HELD_OUT, self.data.split_off
        is_trained = any(self.output_dir.glob("checkpoint-*")) or (self.output_dir / "adapter").exists()
        if not rows or self.config.do_train or not is_trained:
            return
        if not path.is_file() or path.read_bytes() != "".join(f"{line}\n" for line in rows.lines()).encode():
            raise InputError(
                f"eval_split gives other rows than the run in {self.output_dir} held out. Set eval_split to null, "
                f"and eval_dataset_name_or_path to {path if path.is_file() else 'new rows'}."
            )

    def _refuse_users_files(self) -> None:
        """Where no run has written yet, a file that this one would write is the user's. Later ones are set aside."""
        config, folder = self.config, self.output_dir
        has_weights = bool(numbered_checkpoints(folder)) or (folder / "adapter" / RECORD).exists()
        if config.overwrite_output_dir or has_weights or is_training_log(folder / METRICS):
            return
        writes = {
            METRICS: config.do_train,
            f"{self.headline}.png": config.do_train,
            HELD_OUT: config.eval_split is not None,
            PREDICTIONS: config.do_predict,
        }
        if found := [name for name in writes if writes[name] and (folder / name).exists()]:
            raise InputError(
                f"this run would replace {' and '.join(found)} in {folder}, which no run of loraga wrote. "
                "Use a new output_dir, move what is yours away, or set overwrite_output_dir."
            )

    def _questions(self, data: Dataset) -> Prompts:
        prompts, notes = data.prompts(self.config.max_length, keep_all=True, hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return prompts

    def _check_stored_init(self, origin: dict[str, Any] | None = None) -> None:
        """`origin` has further settings that decide the init. A run that resumes is past that, so they may change."""
        if origin and self.request.sample and self.earlier.checkpoint_to_resume() is None:
            self.request = replace(self.request, origin=origin, code=self.reward_code)
        if self.config.do_train:
            self.request.find_stored(self.output_dir / "init", overwrite=self.config.overwrite_output_dir)

    def announce(self) -> None:
        super().announce()
        if self.config.do_train:
            lines, warnings = self.steps.describe_mix()
            for line in lines:
                console.say(line)
            console.warn(*warnings)

    def order(self) -> dict[str, Any]:
        """What a run must share with its checkpoint."""
        order = self.steps.order() | self.config.model_dump(include={"optim", "train_unlearned_tokens"})
        order["keep_other_text"] = self._other_text_weight
        return order | {"init_adapter_digest": self.start.digest if self.start else "unset"}

    @cached_property
    def _other_text_weight(self) -> float:
        """That of the whitening with which the run trains, which a named init may bring."""
        named = self.request.named_init() if self.config.loraga_init_path and self.config.whitens else None
        if named and named.record and named.whitening is not None:
            return named.record.settings.keep_other_text
        return self.config.other_text_weight or 0.0

    @cached_property
    def record(self) -> RunRecord:
        """What each checkpoint says of the run, and what a checkpoint that is to be resumed is compared with."""
        named = self.earlier.named_checkpoint
        return RunRecord(
            order=Order(**self.order()),
            settings=self.config.model_dump(include=set(self.adjustable_keys)),
            last_step=self.steps.total,
            origin=str(named) if named else None,
            reward_code=self.reward_code,
            bf16=None if self.model.device == "cpu" else self.model.amp_dtype == "bfloat16",
        )

    def facts(self) -> dict[str, Any]:
        facts = super().facts() | {LABELS.get(key, key): value for key, value in self.order().items()}
        for kind, questions in (("evaluation", self.eval_questions), ("test", self.test_questions)):
            facts[f"the digest of the {kind} prompts"] = questions and questions.rows.digest[:16]
        facts["the digest of the held-out data"] = self.eval_rows and self.eval_rows.digest[:16]
        facts["the digest of the text for eval_drift"] = self.drift_rows and self.drift_rows.digest[:16]
        facts["the number of chats for eval_drift"] = len(self.drift_prompts)
        return facts


class SFTPlan(TrainingPlan):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._check_stored_init()
        held_out = self.data.held_out if self.evaluates else None  # A fault in it shows before the long work.
        self.steps = Steps(self._tokenized(self.train_data), config, self.model.degrees.replicas)
        self.eval_rows = self._tokenized(held_out) if held_out else None

    def _tokenized(self, data: Dataset) -> StoredRows:
        rows, notes = data.tokenize(hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return rows
