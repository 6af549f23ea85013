"""What a training run knows, and checks, before any weights load."""

from importlib.util import find_spec

from loraga.config.schema import RunConfig
from loraga.data.dataset import DataFile
from loraga.data.prompts import Prompts
from loraga.data.rows import Rows
from loraga.errors import InputError
from loraga.job.plan import Plan
from loraga.job.sharing import HostShare
from trainer.steps import Steps

_HOW_TO_HOLD_OUT = "Set eval_split (such as 0.05) or eval_dataset_name_or_path, or put a dev.* file beside train.*."


class TrainingPlan(Plan):
    """A subclass sets `steps`."""

    steps: Steps

    def __init__(self, config: RunConfig, share: HostShare | None = None) -> None:
        super().__init__(config, share)
        self._check()
        if not self.data.has_held_out and config.do_eval is None and config.do_train:
            self.hints.append(f"There is no held-out data to show whether training works. {_HOW_TO_HOLD_OUT}")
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

    def _questions(self, data: DataFile) -> Prompts:
        prompts, notes = data.prompts(self.config.max_length, keep_all=True, hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return prompts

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

    def _tokenized(self, data: DataFile) -> Rows:
        rows, notes = data.tokenize(hide_progress=self.config.disable_tqdm)
        self.notes += notes
        return rows
