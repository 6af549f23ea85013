"""What a run chooses when the config gives no rate. tests/peers/test_real_defaults.py tries that on a real model."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from loraga.adapter import live
from loraga.adapter.files import Adapter
from loraga.data.batches.rows import draw_order
from loraga.job import plan
from loraga.rollout.engine import LocalEngine
from tests.support import tiny
from tests.support.commands import (
    GRPO,
    INIT,
    SFT,
    assert_same_run,
    init_factors,
    manifest,
    metrics,
    run,
    status,
    training,
    worst_error,
)
from trainer.optimizer import Optimizer


@pytest.fixture
def unset(settings):
    return {key: value for key, value in settings.items() if key != "learning_rate"}


@pytest.mark.parametrize(("method", "gamma"), [("lora_ga", 10**6), ("lora_one", 8192), ("standard", None)])
def test_the_run_is_the_one_that_its_printed_keys_give(unset, tmp_path, capsys, method, gamma):
    output = run(SFT, unset, lora_init=method)
    rate = metrics(output, "learning_rate")[1]
    with_gamma = f" and loraga_stable_gamma: {gamma}" if gamma else ""
    assert f"auto chose {rate:g}. It goes with optim: whitened{with_gamma}." in capsys.readouterr().out
    keys = {"lora_init": method, "learning_rate": rate, "optim": "whitened", "loraga_stable_gamma": gamma}
    assert_same_run(output, run(SFT, unset | keys, output_dir=tmp_path / "given"), 1e-6)


@pytest.mark.parametrize(("module", "keys"), [(SFT, {}), (GRPO, tiny.ROLLOUTS)])
def test_the_init_measures_the_curvature_in_its_own_pass(unset, monkeypatch, module, keys):
    monkeypatch.setattr(
        "loraga.job.start.measure_whitening", None
    )  # Only a pass for the whitening alone would call this.
    output = run(module, unset | keys)
    assert training(output)["order"]["optim"] == "whitened" and (output / "init" / "whitening.safetensors").exists()


def test_that_curvature_is_the_whitened_inits_and_leaves_the_factors_alone(unset, settings, tmp_path):
    output, whitened = run(INIT, unset), run(INIT, unset, lora_init="whitened", output_dir=tmp_path / "whitened")
    found, expected = (load_file(folder / "init" / "whitening.safetensors") for folder in (output, whitened))
    assert worst_error(found, {name: tensor for name, tensor in expected.items() if "first_step" not in name}) < 1e-5
    plain = init_factors(run(INIT, settings, output_dir=tmp_path / "plain"))
    assert worst_error({name: 125 * factor for name, factor in init_factors(output).items()}, plain) < 1e-3


@pytest.mark.parametrize("method", ["lora_ga", "lora_one"])
def test_a_given_rate_means_the_same_after_an_init_that_was_made_without_one(unset, settings, tmp_path, method):
    expected = run(SFT, settings, lora_init=method, output_dir=tmp_path / "fresh")
    init = run(INIT, unset, lora_init=method) / "init"
    stored = {path: path.read_bytes() for path in init.iterdir()}
    assert_same_run(run(SFT, settings, lora_init=method), expected)
    named = {"lora_init": method, "loraga_init_path": init, "output_dir": tmp_path / "named"}
    assert_same_run(run(SFT, settings | named), expected)
    run(SFT, settings | named, max_steps=5)
    assert {path: path.read_bytes() for path in init.iterdir()} == stored


def test_a_run_that_is_given_a_rate_midway_keeps_its_optimizer_and_gamma(unset, tmp_path, capsys):
    unset["save_steps"] = 2
    output = run(SFT, unset)
    copy = shutil.copytree(output, tmp_path / "copy", ignore=shutil.ignore_patterns("adapter", "checkpoint-4"))
    assert_same_run(run(SFT, unset, output_dir=copy, learning_rate=training(output)["learning_rate"]), output, 1e-5)
    assert "keeps optim: whitened, loraga_stable_gamma: 1000000" in capsys.readouterr().out


@pytest.mark.parametrize("is_named", [True, False])
def test_another_run_starts_from_larger_factors_even_if_the_init_was_made_for_sft(unset, tmp_path, is_named):
    made = run(INIT, unset)
    stored = manifest(made)
    keys = tiny.ROLLOUTS | {"loraga_init_path": made / "init", "output_dir": tmp_path / "grpo"}
    output = run(GRPO, unset | keys, max_steps=1) if is_named else run(SFT, unset, optim="adamw")
    start = Adapter.load(output / "adapter").start
    assert worst_error(start, {name: 1000 / 64 * factor for name, factor in init_factors(made).items()}) < 1e-5
    assert manifest(made) == stored


def test_other_text_is_kept_by_default_and_its_init_serves_a_given_rate_too(unset, tmp_path, capsys):
    del unset["keep_other_text"]
    given = run(INIT, unset, keep_other_text=0.25, output_dir=tmp_path / "given")
    found, expected = (load_file(folder / "init" / "whitening.safetensors") for folder in (run(INIT, unset), given))
    assert worst_error(found, expected) == 0 and manifest(given)["settings"]["keep_other_text"] == 0.25
    assert status(SFT, unset, keep_other_text=0) == 2 and "keep_other_text was 0.25" in capsys.readouterr().err
    run(SFT, unset, learning_rate=1e-3)
    assert "Reusing the init" in capsys.readouterr().out


def test_a_named_whitening_that_has_another_weight_is_reported(unset, tmp_path, capsys):
    keys = {"loraga_init_path": run(INIT, unset) / "init", "max_steps": 1}
    for weight, is_reported in ((0, False), (0.5, True)):
        run(SFT, unset | keys, keep_other_text=weight, output_dir=tmp_path / str(weight))
        assert ("was made with keep_other_text: 0," in capsys.readouterr().err) == is_reported
        assert training(tmp_path / str(weight))["order"]["keep_other_text"] == 0


@pytest.mark.parametrize(
    ("length", "labels", "keys", "rows"),
    [
        (60, 30, {}, 16),
        (60, 30, {"max_steps": 80}, 32),  # That is a twentieth of the run.
        (60, 30, {"max_steps": 1000}, 64),
        (32, 30, {}, 24),  # They hold 768 tokens.
        (60, 4, {}, 36),  # They hold 144 labels.
        (60, 6, {"lora_rank": 12}, 32),  # They hold 16 labels for each rank.
        (60, 30, {"dataset_weights": [1]}, 64),
        (60, 30, {"loraga_init_samples": 68}, 68),
    ],
)
def test_the_sample_follows_the_runs_size(settings, tmp_path, length, labels, keys, rows):
    del settings["loraga_init_samples"]
    drawn = np.random.default_rng(0).integers(3, 50, (70, length + 1)).tolist()
    data = [{"input_ids": ids, "labels": [-100] * (length + 1 - labels) + ids[-labels:]} for ids in drawn]
    settings["dataset_name_or_path"] = tiny.write_jsonl(tmp_path / "rows.jsonl", data)
    sample = manifest(run(INIT, settings | keys))["sample"]
    assert sample["rows"] == draw_order(70, 42)[:rows].tolist()
    # A run of another length keeps the stored sample.
    keys = {key: value for key, value in keys.items() if key != "loraga_init_samples"} | {"max_steps": 100}
    assert manifest(run(INIT, settings | keys))["sample"] == sample


def test_the_sketch_is_taken_where_the_exact_gradient_has_no_room(settings, tmp_path, monkeypatch, capsys):
    settings["loraga_sketch_width"] = 8

    def estimator(name, **keys):
        return manifest(run(INIT, settings, output_dir=tmp_path / name, **keys))["settings"]["loraga_estimator"]

    assert estimator("roomy") == "exact" and "sketch" not in capsys.readouterr().out.replace(str(tmp_path), "")
    monkeypatch.setattr(plan, "process_memory", lambda *unused: 800_000)  # The weights take 0.5 MB.
    assert estimator("tight") == "sketch" and "wouldn't fit into a process's 0.8 MB" in capsys.readouterr().out
    assert estimator("roomy") == estimator("asked", loraga_estimator="exact") == "exact"


def test_a_copy_of_a_factor_does_not_hold_its_whole_bank(settings, monkeypatch):
    arrays, copy, assemble = [], Optimizer.copy_parameters, live.assemble
    monkeypatch.setattr(Optimizer, "copy_parameters", lambda self: arrays.extend(copy(self)) or copy(self))
    monkeypatch.setattr(live, "assemble", lambda own, *rest: arrays.extend(x for _, x in own) or assemble(own, *rest))
    factors = Adapter.load(run(SFT, settings, learning_rate="auto") / "adapter").factors
    assert len(arrays) >= 2 * len(factors)
    assert all(array.base._holder_size() < 2 * array.nbytes for array in arrays)


def test_nor_does_an_update_that_an_engine_gets(settings, monkeypatch):
    arrays, refit = [], LocalEngine.refit

    def watched(self, updates, rows):
        arrays.extend(factor for pair in updates.values() for factor in pair)
        refit(self, updates, rows)

    monkeypatch.setattr(LocalEngine, "refit", watched)
    run(GRPO, settings | tiny.ROLLOUTS, lora_init="standard", max_steps=2)
    assert arrays and all(array.base._holder_size() < 2 * array.nbytes for array in arrays)
