"""Runs that a release began under its own defaults end under those, though the defaults have changed."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from loraga.adapter.files import Adapter
from tests.released.make_unset import RUNS, SETTINGS
from tests.support.commands import INIT, SFT, adapter_factors, init_factors, metrics, run, status, worst_error

STORED = Path(__file__).with_name("1-unset")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(STORED.with_name("1"), tmp_path / "released", ignore=shutil.ignore_patterns("runs", "peft"))
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "released", dirs_exist_ok=True))


@pytest.mark.parametrize("name", RUNS)
def test_it_is_finished_and_resumes_to_the_released_result(name, capsys):
    module, keys = RUNS[name]
    run(module, SETTINGS | keys, output_dir=name)
    assert "already finished" in capsys.readouterr().out
    shutil.rmtree(Path(name, "adapter"))
    output = run(module, SETTINGS | keys, output_dir=name)
    printed = capsys.readouterr()
    assert f"Resuming from {name}/checkpoint-2" in printed.out and "is now" not in printed.err
    for key in ("learning_rate", "loss", "grad_norm"):
        assert metrics(output, key) == pytest.approx(metrics(STORED / name, key), rel=1e-3, abs=1e-6)
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(STORED / name / "adapter")) < 1e-3


def test_other_text_cannot_join_a_released_whitening_midway(capsys):
    keys = RUNS["whitened"][1] | {"output_dir": "new", "resume_from_checkpoint": "whitened/checkpoint-2"}
    assert status(SFT, SETTINGS | keys, keep_other_text=2) == 2
    assert "keep_other_text was 0.0 and is now 2.0" in capsys.readouterr().err


def test_a_named_checkpoint_brings_its_defaults_to_a_new_folder():
    output = run(SFT, SETTINGS, output_dir="new", resume_from_checkpoint="default/checkpoint-2")
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(STORED / "default" / "adapter")) < 1e-3


@pytest.mark.parametrize(("name", "other_text"), [("first", 0.25), ("default", 0.25), ("whitened", 0)])
def test_an_init_alone_is_reused_under_the_present_optimizer(name, other_text, capsys):
    for result in ("adapter", "checkpoint-2"):
        shutil.rmtree(Path(name, result))
    settings = SETTINGS | RUNS[name][1]
    run(INIT, settings, output_dir=name)
    adapter = Adapter.load(run(SFT, settings, output_dir=name) / "adapter")
    assert capsys.readouterr().out.count("Reusing the init") == 2
    assert adapter.record.training.order.optim == "whitened"
    assert adapter.record.training.order.keep_other_text == other_text  # A stored whitening has had none.
    for factors in filter(None, (adapter.start, init_factors(name))):
        assert all(np.array_equal(factors[key], stored) for key, stored in init_factors(STORED / name).items())
