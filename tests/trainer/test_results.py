"""When a run logs, evaluates and saves, and what it says at its end."""

import signal

import pytest
from paddlenlp.trainer import TrainerCallback

from loraga.config.schema import RunConfig
from tests.support.commands import SFT, metrics, run, status
from trainer.steps import Steps
from trainer.supervised import SFTTrainer


def steps_at(question, *more, **keys):
    steps = Steps(range(800), RunConfig(model_name_or_path="any", **keys), replicas=1)
    return [step for step in range(1, steps.total + 1) if getattr(steps, question)(step, *more)]


@pytest.mark.parametrize(
    ("held_out", "keys", "expected"),
    [
        (8, {}, list(range(10, 100, 10))),
        (64, {}, [25, 50, 75]),
        (5000, {}, [50]),
        (8, {"eval_with_do_generation": True}, []),
        (8, {"max_steps": 1}, []),
        (8, {"evaluation_strategy": "no"}, []),
        (8, {"eval_steps": 40}, []),
    ],
)
def test_evaluations_that_nobody_asked_for(held_out, keys, expected):
    assert steps_at("can_afford_evaluation", held_out, **keys) == expected


def test_logging_evaluating_and_saving_follow_their_keys():
    assert steps_at("should_log", logging_steps=40, logging_first_step=True) == [1, 40, 80]
    assert steps_at("should_evaluate", eval_steps=40) == [40, 80]
    assert steps_at("should_evaluate", evaluation_strategy="epoch", num_train_epochs=2.5) == [100, 200, 250]
    assert steps_at("should_save", save_steps=40) == [40, 80, 100]
    assert steps_at("should_save", save_strategy="no") == []


def test_sigterm_does_not_wait_for_an_evaluation_that_nobody_asked_for(settings, tmp_path, monkeypatch):
    def measure(self, may_stop, measure=SFTTrainer.measure):
        if self.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return measure(self, may_stop)

    monkeypatch.setattr(SFTTrainer, "measure", measure)
    assert status(SFT, settings) == 143
    assert list(metrics(tmp_path / "out", "eval_loss")) == [0] and (tmp_path / "out" / "checkpoint-2").is_dir()
    monkeypatch.undo()
    assert list(metrics(run(SFT, settings), "eval_loss")) == [0, 2, 4]


def test_a_logger_gets_every_evaluation_and_the_measured_rate(settings, monkeypatch):
    heard = []

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            heard.append((state.global_step, args.learning_rate, logs))

    monkeypatch.setattr("trainer.results.get_reporting_integration_callbacks", lambda names: [Logger])
    output = run(SFT, settings, learning_rate="auto")
    assert {step: logs["eval_loss"] for step, _, logs in heard if "eval_loss" in logs} == metrics(output, "eval_loss")
    assert {rate for _, rate, _ in heard} == {metrics(output, "learning_rate")[1]}


def test_the_last_lines_give_the_result_the_plot_and_the_next_command(settings, tmp_path, capsys):
    output = run(SFT, settings, output_dir=tmp_path / "my run", eval_drift=True)
    losses = metrics(output, "eval_loss")
    assert list(losses) == [0, 2, 4] and (output / "loss.png").exists()
    assert capsys.readouterr().out.splitlines()[-4:] == [
        f"  held-out loss  {losses[0]:.4f} before, {losses[4]:.4f} after",
        f"  drift on other text  {metrics(output, 'eval_drift')[4]:.3f} nats a token, which is small",
        f"  plot  {output / 'loss.png'}",
        f"Next: loraga generate --adapter '{output / 'adapter'}' --prompt \"...\"",
    ]
    losses = metrics(run(SFT, settings, do_eval=False, chat_template="chatml"), "loss")
    result, _, following = capsys.readouterr().out.splitlines()[-3:]
    assert result == f"  training loss  {losses[1]:.4f} at first, {losses[4]:.4f} at last"
    assert following == f"Next: loraga chat --adapter {tmp_path / 'out' / 'adapter'}"
