"""What a run tells of itself: its metrics, evaluations, plot, predictions and last lines."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paddlenlp.trainer import TrainerControl, TrainerState
from paddlenlp.trainer.integrations import get_reporting_integration_callbacks

from loraga import console
from loraga.job.data import HELD_OUT
from loraga.job.run import Run
from loraga.report.curves import curve, plot_metric
from loraga.rollout.answers import write_answers
from loraga.storage import write_lines, writing
from trainer.generation import generate
from trainer.metrics import METRICS, MetricsLog
from trainer.output_folder import OutputFolder, new_version
from trainer.plan import PREDICTIONS, TrainingPlan


class Results:
    """Call its methods on every rank, except for `plot`."""

    def __init__(self, run: Run, output: OutputFolder) -> None:
        """This is where a run first changes earlier results, so make it once the run is sure to start."""
        assert isinstance(run.plan, TrainingPlan)
        self._run, self._plan, self._config = run, run.plan, run.plan.config
        self._folder, self._overwrite = output.work_dir, self._config.overwrite_output_dir
        self._resumed_folder = output.resume.folder if output.resume else None
        self._loggers: list[Any] = []
        is_first, trains = run.layout.is_first, self._config.do_train
        with run.layout.all_or_raise():
            if is_first and trains:
                output.begin()
            path = self._folder / METRICS
            self.log = MetricsLog(path, output.own_step, writes=is_first and (trains or not path.exists()))
            held_out = run.plan.data.split_off
            if is_first and held_out:
                with new_version(self._folder / HELD_OUT, overwrite=self._overwrite) as draft:
                    write_lines(draft, held_out.lines())
                console.say(f"{len(held_out)} rows are held out. They are in {self._folder / HELD_OUT}.")

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Within this, metrics also go to PaddleNLP's loggers for `report_to`."""
        if self._run.layout.is_first:
            self._loggers = [logger() for logger in get_reporting_integration_callbacks(self._config.report_to)]
        self._tell_loggers("on_train_begin", 0)
        try:
            yield
        finally:
            self._tell_loggers("on_train_end", 0)
            self._loggers = []

    def _tell_loggers(self, event: str, step: int, **values: Any) -> None:
        state = TrainerState(global_step=step, max_steps=self._plan.steps.total)
        for logger in self._loggers:
            getattr(logger, event)(self._run.args, state, TrainerControl(), model=self._run.model, **values)

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        self.log.record(step, metrics)
        self._tell_loggers("on_log", step, logs={key: value for key, value in metrics.items() if value is not None})

    def add_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        """With `eval_with_do_generation`, this also generates and scores answers."""
        if questions := self._plan.eval_questions:
            metrics = metrics | {f"eval_{key}": value for key, value in generate(self._run, questions)[1].items()}
        self.add(step, metrics)
        _say(f"step {step}: held-out", metrics)
        if not self._config.do_train:
            self._store(step, self._plan.data.held_out.name, metrics)

    def evaluation(self, step: int) -> dict[str, Any] | None:
        """The line of the latest step, if that is `step` and has been evaluated."""
        line = self.log.lines[-1] if self.log.lines and self._config.do_train else {}
        return line if line.get("step") == step and f"eval_{self._plan.headline}" in line else None

    def plot(self) -> None:
        if self.log.lines:
            with new_version(self._folder / f"{self._plan.headline}.png", overwrite=self._overwrite) as draft:
                plot_metric({"": self.log.lines}, draft, self._plan.headline, "png")

    def predict(self, step: int) -> None:
        """Answer the test rows, if `do_predict` asks for that."""
        if self._plan.test_questions is None:
            return
        answers, scores = generate(self._run, self._plan.test_questions)
        path = self._plan.output_dir / PREDICTIONS
        with self._run.layout.all_or_raise():
            if self._run.layout.is_first:
                with new_version(path, overwrite=self._overwrite) as draft:
                    write_answers(draft, answers)
        console.say(f"Wrote {len(answers)} predictions for {self._plan.data.test.name} to {path}")
        if metrics := {f"test_{key}": value for key, value in scores.items()}:
            _say(f"step {step}: predictions'", metrics)
            self._store(step, self._plan.data.test.name, metrics)

    def _store(self, step: int, data: str, metrics: dict[str, float]) -> None:
        plan = self._plan
        weights = plan.output_dir / "adapter" if plan.config.do_train else self._resumed_folder
        line = {"weights": str(weights or plan.config.model_name_or_path), "step": step, "data": data} | metrics
        path = plan.output_dir / "evaluations.jsonl"
        with self._run.layout.all_or_raise():
            if self._run.layout.is_first:
                with writing(path), path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(line) + "\n")

    def say_last_lines(self, result_step: int, seconds: float, *, drift_covers_chats: bool) -> None:
        """The result, where its plot is, and the command that comes next."""
        plan, headline, last_step = self._plan, self._plan.headline, self._plan.steps.total
        console.say(f"Adapter in {plan.output_dir / 'adapter'}, after {last_step} steps and {seconds:.0f} s")
        if result_step != last_step:
            console.say(f"  it holds step {result_step}, the best one")
        held_out = self._before_and_after(f"eval_{headline}", result_step)
        logged = [line[headline] for line in self.log.lines if headline in line]
        if held_out:
            console.say(f"  held-out {headline}  {held_out}")
            for name, key in plan.source_metrics.items():
                if own := self._before_and_after(key, result_step):
                    console.say(f"    {name}  {own}")
        elif logged:
            console.say(f"  training {headline}  {logged[0]:.4f} at first, {logged[-1]:.4f} at last")
        if (drift := curve(self.log.lines, "eval_drift").get(result_step)) is not None:
            text = "other text and chats" if drift_covers_chats else "other text"
            console.say(f"  drift on {text}  {drift:.3f} nats a token, which is {_size_of(drift)}")
        if self.log.lines:
            console.say(f"  plot  {plan.output_dir / f'{headline}.png'}")
        adapter = shlex.quote(str(plan.output_dir / "adapter"))
        if plan.encoder.chat_template:
            console.say(f"Next: loraga chat --adapter {adapter}")
        else:
            console.say(f'Next: loraga generate --adapter {adapter} --prompt "..."')

    def _before_and_after(self, key: str, result_step: int) -> str | None:
        values = {line["step"]: line[key] for line in self.log.lines if key in line}
        if result_step not in values:
            return None
        before = f"{values[0]:.4f} before, " if 0 in values else ""
        return f"{before}{values[result_step]:.4f} after"


def _size_of(drift: float) -> str:
    """docs/evaluation.md says what these sizes have meant for the loss on other text."""
    if drift < 0.1:
        return "small"
    return "moderate" if drift < 0.3 else "large. Check its other skills"


def _say(heading: str, metrics: dict[str, float]) -> None:
    values = (f"{key.partition('_')[2].replace('_', ' ')} {value:.4f}" for key, value in metrics.items())
    console.say(f"{heading} {', '.join(values)}")
