"""What happens at the stock loop's events: the first evaluation, seeding, pre-emption and the progress bar."""

from typing import TYPE_CHECKING, Any

import paddle
from paddlenlp.trainer import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from loraga import console, seeding

if TYPE_CHECKING:
    from trainer.base import AdapterTrainer


class Events(TrainerCallback):
    def __init__(self, trainer: "AdapterTrainer") -> None:
        self._trainer = trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.best_model_checkpoint = None  # The stock loop would unpickle a file in the folder that this names.
        self._trainer.evaluate_start()
        self._bar = console.progress(
            "Training", state.max_steps, "step", hidden=args.disable_tqdm, done=state.global_step
        )
        self._trainer.sigterm.begin()

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._trainer.stop_if_preempted()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Tensor shards must draw the same dropout mask for the input that they share.
        layout = self._trainer.layout
        paddle.seed(int(seeding.generator(args.seed, state.global_step, layout.replica, layout.stage).integers(2**31)))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        name = self._trainer.headline
        self._bar.set_postfix({name: f"{self._trainer.step_metrics[name]:.4f}"}, refresh=False)
        self._bar.update()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.close_bar()

    def close_bar(self) -> None:
        self._bar.close()
