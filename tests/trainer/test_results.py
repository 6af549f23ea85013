"""When a run logs, evaluates and saves, and what it says at its end."""

import pytest

from loraga.config.schema import RunConfig
from tests.support.commands import SFT, metrics, run
from trainer.steps import Steps


def steps_at(event, rows=800, held_out=None, **keys):
    steps = Steps(range(rows), RunConfig(model_name_or_path="any", **keys), replicas=1)
    more = [held_out] if held_out else []
    return [step for step in range(1, steps.total + 1) if getattr(steps, event)(step, *more)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"held_out": 8}, list(range(10, 100, 10))),
        ({"held_out": 64}, [25, 50, 75]),
        ({"held_out": 5000}, [50]),
        ({"held_out": 8, "eval_with_do_generation": True}, [50]),
        ({"held_out": 8, "max_steps": 1}, []),
        ({"held_out": 8, "evaluation_strategy": "no"}, []),
        ({"held_out": 8, "eval_steps": 40}, [40, 80]),
        ({"held_out": 8, "evaluation_strategy": "epoch", "num_train_epochs": 2.5}, [100, 200, 250]),
    ],
)
def test_evaluations_between_the_first_and_the_last(keys, expected):
    assert steps_at("evaluates", **keys) == expected


def test_logging_and_saving_follow_their_keys():
    assert steps_at("logs", logging_steps=40, logging_first_step=True) == [1, 40, 80]
    assert steps_at("saves", save_steps=40) == [40, 80, 100]
    assert steps_at("saves", save_strategy="no") == []


def test_the_last_lines_give_the_result_the_plot_and_the_next_command(settings, tmp_path, capsys):
    output = run(SFT, settings, output_dir=tmp_path / "my run")
    losses = metrics(output, "eval_loss")
    assert list(losses) == [0, 2, 4] and (output / "loss.png").exists()
    assert capsys.readouterr().out.splitlines()[-3:] == [
        f"  held-out loss  {losses[0]:.4f} before, {losses[4]:.4f} after",
        f"  plot  {output / 'loss.png'}",
        f"Next: loraga generate --adapter '{output / 'adapter'}' --prompt \"...\"",
    ]
    losses = metrics(run(SFT, settings, do_eval=False, chat_template="chatml"), "loss")
    result, _, following = capsys.readouterr().out.splitlines()[-3:]
    assert result == f"  training loss  {losses[1]:.4f} at first, {losses[4]:.4f} at last"
    assert following == f"Next: loraga chat --adapter {tmp_path / 'out' / 'adapter'}"
