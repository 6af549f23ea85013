"""Several rewards with weights, the columns that they take, and GRPO's default batch."""

import json

import pandas
import pytest

from tests.support import tiny
from tests.support.commands import GRPO, metrics, run, status

REWARDS = """
def length(completion):
    return len(completion)

def from_the_row(completion, answer, data_source, bonus, extra_info, absent=0):
    assert (answer, data_source) == ("7", "sums") and extra_info == {"bonus": bonus, "tests": ["a", "b"]}
    return bonus + absent

def needs_more(completion, missing):
    return 0
"""
ROW = {
    "data_source": "sums",
    "reward_model": {"style": "rule", "ground_truth": "7"},
    "extra_info": {"bonus": 0.25, "tests": ["a", "b"]},
}


@pytest.fixture
def verl(settings, tmp_path):
    (tmp_path / "own.py").write_text(REWARDS)
    table = pandas.DataFrame([{"prompt": [{"role": "user", "content": f"say {n}"}]} | ROW for n in range(20)])
    table.to_parquet(tmp_path / "rows.parquet")
    return settings | tiny.ROLLOUTS | {"dataset_name_or_path": tmp_path / "rows.parquet", "max_steps": 2}


def test_each_reward_gets_its_columns_its_weight_and_its_own_curve(verl, tmp_path, capsys, drawn_plots):
    names = [f"{tmp_path / 'own.py'}:{name}" for name in ("length", "from_the_row")] + ["final_number"]
    output = run(GRPO, verl, reward=names, reward_weights=[0.5, -2, 0], eval_split=4)
    assert "is not read" not in capsys.readouterr().err
    for prefix in ("", "eval_"):
        total, length, bonus = (metrics(output, f"{prefix}reward{n}") for n in ("", "/length", "/from_the_row"))
        assert set(bonus.values()) == {0.25} and min(length.values()) > 0
        assert total == pytest.approx({step: 0.5 * value - 0.5 for step, value in length.items()})
    again = {"eval_dataset_name_or_path": output / "held_out.jsonl", "do_train": False}
    run(GRPO, verl | again, reward=names, reward_weights=[0.5, -2, 0])
    assert tiny.read_jsonl(output / "evaluations.jsonl")[0]["eval_reward"] == metrics(output, "eval_reward")[2]


def test_a_missing_column_or_weight_is_named_before_any_work(verl, tmp_path, capsys):
    assert status(GRPO, verl, reward=f"{tmp_path / 'own.py'}:needs_more") == 2
    assert "takes missing, but" in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert status(GRPO, verl, reward_weights=[1, 2]) == 2
    assert "one weight for each of the 1 rewards" in capsys.readouterr().err


def test_a_default_step_has_eight_prompts_but_a_run_keeps_the_batch_that_it_began_with(verl, tmp_path):
    def batch(**keys):
        output = run(GRPO, verl | keys)
        return json.loads((output / "adapter" / "loraga.json").read_text())["training"]["order"]["global_batch_size"]

    del verl["per_device_train_batch_size"], verl["gradient_accumulation_steps"]
    assert batch(output_dir=tmp_path / "new") == 8 * verl["num_generations"]
    assert batch(gradient_accumulation_steps=1) == batch(max_steps=4) == 8
