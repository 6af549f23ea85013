"""Runs on text that the release of format version 1 began, and whose rows now tokenize differently."""

import json
import shutil
from pathlib import Path

import pytest

from loraga.data.tokens.writers import PlainWriter
from loraga.job import plan
from tests.support import tiny
from tests.support.commands import INIT, metrics, run, status

STORED = Path(__file__).with_name("1-text")
COMMANDS = json.loads((STORED / "commands.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "released"))


@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_and_says_why_the_tokens_changed(name, capsys):
    output = run(*COMMANDS[name])
    printed = capsys.readouterr()
    assert f"Resuming from {name}/checkpoint-2" in printed.out and printed.err.count("its tokens have changed") == 1
    assert list(metrics(output, "loss")) == [1, 2, 3, 4]
    assert metrics(output, "loss")[2] == metrics(STORED / name, "loss")[2]
    assert list(metrics(run(*COMMANDS[name], max_steps=6), "loss"))[-1] == 6  # Its own checkpoints resume too.
    date = json.loads((output / "adapter" / "loraga.json").read_text())["prompting"]["date"]
    assert date == (None if name == "plain" else "2024-07-26")


def test_its_init_is_reused(capsys):
    run(INIT, COMMANDS["chat"][1])
    printed = capsys.readouterr()
    assert "already holds this init" in printed.out and "its tokens have changed" in printed.err


@pytest.mark.parametrize("name", COMMANDS)
def test_data_of_another_size_is_still_refused(name, capsys):
    records = tiny.read_jsonl(Path("train.jsonl"))
    tiny.write_jsonl(Path("train.jsonl"), records * 2)
    shutil.rmtree(Path(name, "init"))  # Otherwise the init is the first to object.
    assert status(*COMMANDS[name]) == 2
    assert "digest of the tokenized training data was" in capsys.readouterr().err


def test_a_run_of_this_release_is_tied_to_its_rows_and_outlasts_new_rules(monkeypatch, capsys):
    module, settings = COMMANDS["plain"]
    settings = settings | {"output_dir": "new"}
    run(module, settings)
    monkeypatch.setattr(PlainWriter, "__init__", with_another_prompt(PlainWriter.__init__))
    assert status(module, settings, max_steps=6) == 2  # Within one release, other tokens are a mistake.
    monkeypatch.setattr(plan, "__version__", "99")
    assert status(module, settings, max_steps=6, max_length=50) == 2
    records = tiny.read_jsonl(Path("train.jsonl"))
    records[5]["messages"][2]["content"] = "Other?"
    assert status(module, settings, max_steps=6, dataset_name_or_path=tiny.write_jsonl(Path("b.jsonl"), records)) == 2
    capsys.readouterr()
    assert list(metrics(run(module, settings, max_steps=6), "loss"))[-1] == 6
    warnings = capsys.readouterr().err
    assert "its tokens have changed" in warnings and "too little" not in warnings


def with_another_prompt(init):
    return lambda self, tokenizer, template, splits: init(self, tokenizer, f"{template} ", splits)
