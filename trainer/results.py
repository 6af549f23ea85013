"""Prints and stores what each evaluation finds, and writes the held-out rows, the plot and the predictions."""

import json
from pathlib import Path
from typing import Any

from loraga import console
from loraga.job.data import HELD_OUT
from loraga.job.run import Run
from loraga.report.curves import plot_metric
from loraga.rollout.answers import write_answers
from loraga.storage import write_lines, writing
from trainer.generation import generate
from trainer.output_files import PREDICTIONS, new_version
from trainer.plan import TrainingPlan


class Results:
    """The results of a run's evaluations and predictions. Call its methods on every rank."""

    def __init__(self, run: Run, folder: Path, evaluated: Path | None) -> None:
        """`folder` is where the run works. `evaluated` has the weights of a run that doesn't train, or is None."""
        assert isinstance(run.plan, TrainingPlan)
        self._run, self._plan, self._evaluated = run, run.plan, evaluated
        self._folder, self._overwrite = folder, run.plan.config.overwrite_output_dir
        if (rows := run.plan.data.split_off) and run.layout.is_first:
            with new_version(folder / HELD_OUT, overwrite=self._overwrite) as draft:
                write_lines(draft, rows.lines())
            console.say(f"{len(rows)} rows are held out. They are in {folder / HELD_OUT}.")

    def plot(self, lines: list[dict[str, Any]], metric: str) -> None:
        if lines and self._run.layout.is_first:
            with new_version(self._folder / f"{metric}.png", overwrite=self._overwrite) as draft:
                plot_metric({"": lines}, draft, metric, "png")

    def generated_metrics(self) -> dict[str, float]:
        """What `eval_with_do_generation` adds."""
        questions = self._plan.eval_questions
        return {f"eval_{key}": value for key, value in generate(self._run, questions)[1].items()} if questions else {}

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """A run that trains keeps its evaluations in metrics.jsonl instead."""
        _say(f"step {step}: held-out", metrics)
        if not self._plan.config.do_train:
            self._store(step, self._plan.data.held_out.name, metrics)

    def predict(self, step: int) -> None:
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
        weights = plan.output_dir / "adapter" if plan.config.do_train else self._evaluated
        line = {"weights": str(weights or plan.config.model_name_or_path), "step": step, "data": data} | metrics
        path = plan.output_dir / "evaluations.jsonl"
        with self._run.layout.all_or_raise():
            if self._run.layout.is_first:
                with writing(path), path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(line) + "\n")


def _say(heading: str, metrics: dict[str, float]) -> None:
    values = (f"{key.partition('_')[2].replace('_', ' ')} {value:.4f}" for key, value in metrics.items())
    console.say(f"{heading} {', '.join(values)}")
