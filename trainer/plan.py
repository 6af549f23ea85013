"""What a training run knows, and checks, before any weights load."""

from importlib.util import find_spec
from typing import Any

from loraga.config.schema import RunConfig
from loraga.data.dataset import Dataset
from loraga.data.tokens.stored import Prompts, StoredRows
from loraga.errors import InputError
from loraga.job.data import HELD_OUT
from loraga.job.plan import Plan
from loraga.launch.sharing import HostShare
from trainer.metrics import METRICS
from trainer.output_files import PREDICTIONS, refuse_users_files
from trainer.resume_keys import labelled
from trainer.steps import Steps

_HOW_TO_HOLD_OUT = "Set eval_split (such as 0.05) or eval_dataset_name_or_path, or put a dev.* file beside train.*."


class TrainingPlan(Plan):
    """A `Plan` with evaluation and prediction added. A subclass sets `steps` and `eval_rows`."""

    headline = "loss"  # This is the metric of the progress bar, the plot and the closing lines.
    reward_code: str | None = None  # This is the digest of a reward function of the user's.
    steps: Steps
    eval_rows: StoredRows | None

    def __init__(self, config: RunConfig, share: HostShare | None = None) -> None:
        super().__init__(config, share)
        self._check()
        if not self.data.has_held_out and config.do_eval is None and config.do_train:
            self.hints.append(f"there is no held-out data to show whether training works. {_HOW_TO_HOLD_OUT}")
        self._check_split()
        if not config.overwrite_output_dir:
            written = {METRICS: config.do_train, f"{self.headline}.png": config.do_train}
            written |= {HELD_OUT: config.eval_split is not None, PREDICTIONS: config.do_predict}
            refuse_users_files(self.output_dir, [name for name, is_written in written.items() if is_written])
        # These rows get generated answers: at each evaluation, and at the end.
        self.eval_questions = self._questions(self.data.held_out) if config.eval_with_do_generation else None
        self.test_questions = self._questions(self.data.test) if config.do_predict else None

    def _check(self) -> None:
        config = self.config
        needs = {
            "do_eval": config.do_eval,
            "do_train: false": not config.do_train and not config.do_predict,
            "load_best_model_at_end": config.load_best_model_at_end,
            "eval_with_do_generation": config.eval_with_do_generation,
        }
        if not self.evaluates and (wanted := [key for key, on in needs.items() if on]):
            remedy = "Set do_eval to true." if self.data.has_held_out else _HOW_TO_HOLD_OUT
            raise InputError(f"{wanted[0]} needs evaluation. {remedy}")
        for logger, package in (("tensorboard", "tensorboardX"), ("wandb", "wandb")):
            if logger in config.report_to and find_spec(package) is None:
                raise InputError(f"report_to: {logger} needs `pip install {package}`")

    def _check_split(self) -> None:
        """A split of other data, or another split, would score an adapter on rows that it has learned."""
        path, rows = self.output_dir / HELD_OUT, self.data.split_off
        is_trained = any(self.output_dir.glob("checkpoint-*")) or (self.output_dir / "adapter").exists()
        if not rows or self.config.do_train or not is_trained:
            return
        if not path.is_file() or path.read_bytes() != "".join(f"{line}\n" for line in rows.lines()).encode():
            remedy = (
                f"Set eval_split to null, and eval_dataset_name_or_path to {path if path.is_file() else 'new rows'}."
            )
            raise InputError(f"eval_split gives other rows than the run in {self.output_dir} held out. {remedy}")

    def _questions(self, data: Dataset) -> Prompts:
        prompts, notes = data.prompts(self.config.max_length, keep_all=True, hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return prompts

    def facts(self) -> dict[str, Any]:
        questions = {"evaluation": self.eval_questions, "test": self.test_questions}
        digests = {f"the digest of the {kind} prompts": own and own.rows.digest[:16] for kind, own in questions.items()}
        held_out = {"the digest of the held-out data": self.eval_rows and self.eval_rows.digest[:16]}
        return super().facts() | labelled(self.order()) | digests | held_out

    def order(self) -> dict[str, object]:
        """What a run must share with its checkpoint."""
        return self.steps.order()

    def check_stored_init(self) -> None:
        if self.config.do_train:
            self.request.find_stored(self.output_dir / "init", overwrite=self.config.overwrite_output_dir)


class SFTPlan(TrainingPlan):
    def __init__(self, config: RunConfig, share: HostShare | None = None) -> None:
        super().__init__(config, share)
        self.check_stored_init()
        held_out = self.data.held_out if self.evaluates else None  # A fault in it shows before the long work.
        self.steps = Steps(self._tokenized(self.train_data), config, self.model.degrees.replicas)
        self.eval_rows = self._tokenized(held_out) if held_out else None

    def _tokenized(self, data: Dataset) -> StoredRows:
        rows, notes = data.tokenize(hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return rows
