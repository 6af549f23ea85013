"""A run that diverges goes back if its rate is automatic, and otherwise stops. It never saves a wrecked adapter."""

import json
import re

import pytest
from safetensors.numpy import load_file, save_file

from loraga.config import rates
from tests.support import stock, tiny
from tests.support.commands import GRPO, PPO, SFT, adapter_factors, assert_same_run, metrics, run, status, worst_error
from tests.support.mishaps import nan_once
from trainer.divergence import DivergenceError, PolicyGuard
from trainer.supervised import SFTTrainer


@pytest.fixture(scope="module")
def confident(tmp_path_factory):
    """A random model with a large head, so that its loss can spike as a real model's does."""
    folder = tiny.write_model(tmp_path_factory.mktemp("confident"), num_hidden_layers=2)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] *= 8
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def practised(settings, confident, tmp_path):
    """Settings for data that the model already knows: each answer is its own likeliest token."""
    model, rows = stock.load(confident), tiny.token_rows(21, seed=1)
    for row in rows:
        row["labels"] = [-100, *stock.logits(model, [row])[:-1].argmax(-1).tolist()]
    data = tiny.write_jsonl(tmp_path / "known.jsonl", rows)
    return settings | {"model_name_or_path": confident, "dataset_name_or_path": data}


@pytest.mark.parametrize("steps", [1, 6])  # No step's loss shows what the last update did.
def test_a_given_rate_stops_the_run_with_the_cause_and_no_wrecked_weights(practised, tmp_path, capsys, steps):
    assert status(SFT, practised, learning_rate=0.3, max_steps=steps, save_steps=1) == 1
    error = capsys.readouterr().err
    found = re.search(
        r"diverged.*after step 1, the loss .* is ([\d.]+), and without the adapter it is ([\d.]+)\.", error
    )
    assert float(found[1]) > 2 * float(found[2]) and "Lower learning_rate" in error
    assert not list((tmp_path / "out").rglob("peft_model*"))


def test_a_spike_is_seen_at_once_without_a_checkpoint(practised, tmp_path):
    assert status(SFT, practised, learning_rate=0.3, max_steps=30, save_strategy="no") == 1
    assert list(metrics(tmp_path / "out", "loss")) == [1]


def test_hard_rows_are_no_divergence(practised, tmp_path, monkeypatch):
    rows = tiny.read_jsonl(practised["dataset_name_or_path"]) + tiny.token_rows(6, seed=5)
    keys = {"dataset_name_or_path": tiny.write_jsonl(tmp_path / "mixed.jsonl", rows), "learning_rate": 1e-5}
    keys |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 27}
    probes, probe = [], SFTTrainer._loss_of
    monkeypatch.setattr(SFTTrainer, "_loss_of", lambda self, rows: probes.append(rows) or probe(self, rows))
    losses = metrics(run(SFT, practised | keys), "loss")
    assert max(losses.values()) > 3 * losses[1] + 1 and 2 < len(probes) < 8


def choose_rate(monkeypatch, rate):
    monkeypatch.setattr(rates.AutoRate, "value", rate)


def test_an_automatic_rate_that_is_too_high_is_halved_until_the_run_is_sound(practised, tmp_path, monkeypatch, capsys):
    del practised["learning_rate"]
    choose_rate(monkeypatch, 0.15)
    output = run(SFT, practised)
    training = json.loads((output / "adapter" / "loraga.json").read_text())["training"]
    halvings = capsys.readouterr().out.count("It goes back to step 0")
    assert halvings and training["learning_rate"] == training["auto_rate"]["value"] / 2**halvings
    keys = {"learning_rate": training["learning_rate"], "optim": "whitened", "loraga_stable_gamma": 10**6}
    clean = run(SFT, practised | keys, output_dir=tmp_path / "clean")
    assert metrics(output, "loss") == metrics(clean, "loss")
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(clean / "adapter")) == 0


@pytest.mark.parametrize("keys", [{"save_total_limit": 1}, {"load_best_model_at_end": True, "eval_steps": 1}])
def test_it_does_not_go_back_to_a_checkpoint_that_is_worse_than_no_training(practised, tmp_path, monkeypatch, keys):
    choose_rate(monkeypatch, 0.03)
    practised |= {"learning_rate": "auto", "max_steps": 2, "lr_scheduler_type": "constant"}
    practised["eval_dataset_name_or_path"] = practised["dataset_name_or_path"]
    output = run(SFT, practised | keys, save_steps=1)
    training = json.loads((output / "adapter" / "loraga.json").read_text())["training"]
    assert metrics(output, "learning_rate")[1] == training["learning_rate"] < training["auto_rate"]["value"]
    assert not list(output.glob("*.earlier-*"))


def test_it_gives_up_after_four_halvings(practised, tmp_path, monkeypatch, capsys):
    choose_rate(monkeypatch, 100.0)
    assert status(SFT, practised, learning_rate="auto") == 1
    printed = capsys.readouterr()
    assert printed.out.count("It goes back") == 4 and "no adapter was saved" in printed.err
    assert "with optim: whitened and loraga_stable_gamma: 1000000" in printed.err
    assert not (tmp_path / "out" / "adapter").exists()


@pytest.mark.parametrize(
    ("module", "keys"),
    [
        (SFT, {"optim": "adamw", "lora_dropout": 0.1}),
        (GRPO, tiny.ROLLOUTS),
        (PPO, tiny.ROLLOUTS | {"critic_lora_rank": 2}),
    ],
)
@pytest.mark.parametrize("failing_step", [2, 4])
def test_going_back_gives_the_run_that_lowers_its_rate_there(settings, tmp_path, module, keys, failing_step):
    settings |= keys | {"learning_rate": "auto", "save_steps": 2, "eval_steps": 2, "lr_scheduler_type": "constant"}
    with nan_once(failing_step):
        output = run(module, settings)
    settings["output_dir"] = tmp_path / "clean"
    training = json.loads((output / "adapter" / "loraga.json").read_text())["training"]
    given = {"optim": training["order"]["optim"], "loraga_stable_gamma": 4096}
    if failing_step > 2:
        run(module, settings | given, learning_rate=training["auto_rate"]["value"], max_steps=2)
    assert_same_run(output, run(module, settings | given, learning_rate=training["auto_rate"]["value"] / 2), 1e-4)


def test_a_policy_that_collapses_stops_the_run(practised, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"src": f"say {n}", "tgt": "a"} for n in range(16)])
    keys = {"dataset_name_or_path": data, "reward": "tests.support.rewards:constant", "lora_init": "standard"}
    keys |= {"learning_rate": 0.3, "max_steps": 12, "updates_per_rollout": 1, "save_strategy": "no"}
    assert status(PPO, practised | tiny.ROLLOUTS | keys) == 1
    assert "nats a token from its reference" in capsys.readouterr().err and not (tmp_path / "out/adapter").exists()


def test_a_policy_may_go_far_if_it_earns_more():
    guard = PolicyGuard({"reward": 0.2, "kl": 0.0})
    for step in range(2, 9):
        guard.check_step(0.9 if step < 6 else 0.0, 5.0, step, is_last=False)
    with pytest.raises(DivergenceError, match=r"from 0\.2 to 0$"):
        guard.check_step(0.0, 5.0, 9, is_last=False)
