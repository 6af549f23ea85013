import re
import sys

import pytest

from loraga import cli
from tests.support import tiny
from tests.support.commands import finish, spawn


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = {
        "a": [
            {"step": 0, "eval_loss": 2.0},
            {"step": 1, "loss": 1.5, "learning_rate": 2e-3, "eval_loss": 0.5},
            {"step": 2, "loss": 0.25, "learning_rate": 1e-3, "eval_loss": 0.75, "eval_accuracy": 0.5},
        ],
        "b": [{"step": 1, "loss": 3.0, "reward": 0.5}, {"step": 2, "loss": None, "reward": 1.0, "eval_reward": 0.75}],
    }
    for name, lines in logs.items():
        (tmp_path / name).mkdir()
        tiny.write_jsonl(tmp_path / name / "metrics.jsonl", lines)
    (tmp_path / "b.yaml").write_text("output_dir: b")


def table(text):
    return {label: cells for label, *cells in (re.split(r"\s{3,}", line) for line in text.split("\n\n")[0].split("\n"))}


def test_the_table_and_the_plot(tmp_path, capsys):
    (tmp_path / "compare.png").write_text("mine")
    assert cli.main(["compare", "a", "b.yaml"]) == 0
    assert table(capsys.readouterr().out) == {
        "": ["a", "b"],
        "steps": ["2", "2"],
        "highest learning rate": ["0.002", "-"],
        "last training loss": ["0.25", "3"],
        "first held-out loss": ["2.0000", "-"],
        "best held-out loss": ["0.5000 at step 1", "-"],
        "last held-out loss": ["0.7500", "-"],
        "last held-out accuracy": ["0.5000", "-"],
        "last held-out reward": ["-", "0.7500"],
    }
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "compare.earlier-1.png").read_text() == "mine"
    assert cli.main(["compare", "--config", "b.yaml", "--output", "b.svg"]) == 0
    assert table(capsys.readouterr().out)["last training reward"] == ["1"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "name the runs"),
        ("a gone", "gone has no metrics.jsonl"),
        ("a b --metric reward", "a has logged no reward. --metric takes loss, "),
        ("a --output plot.txt", "--output: plot.txt"),
    ],
)
def test_mistakes(words, cause, capsys):
    assert cli.main(["compare", *words.split()]) == 2 and cause in capsys.readouterr().err


@pytest.mark.wide
def test_the_plot_under_its_other_name(tmp_path):
    code, output = finish(spawn([sys.executable, "-m", "tools.plot_runs", "a", "b"], cwd=tmp_path))
    assert code == 0 and (tmp_path / "losses.png").exists(), output
