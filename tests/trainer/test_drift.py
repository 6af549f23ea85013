"""`eval_drift`, against stock PaddleNLP and NumPy. tests/parallel/test_layouts.py compares it in every layout."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from loraga import cli, seeding
from tests.support import stock, tiny
from tests.support.commands import SFT, export, flags, metrics, run, status
from trainer.drift import ANSWER_LENGTH, OWN_LENGTH, OWN_ROWS
from trainer.drift_chats import REQUESTS

pytestmark = pytest.mark.settings(eval_drift=None)


def mean_kl(before, after, rows):
    odds = (np.exp(stock.logits(model, rows).astype("float64")) for model in (before, after))
    p, q = (own / own.sum(1, keepdims=True) for own in odds)
    is_labelled = np.concatenate([[*row["labels"][1:], -100] for row in rows]) != -100
    return (p * np.log(p / q)).sum(1)[is_labelled].mean()


def merged(output):
    return stock.load(export(output, "merged", output.with_name(f"{output.name}-merged")))


def test_by_default_it_is_the_kl_divergence_on_the_bases_own_samples(llama, settings, capsys):
    output, base = run(SFT, settings, learning_rate=2e-2, seed=7), stock.load(llama)
    drift, rows = metrics(output, "eval_drift"), stock.own_text(base, OWN_ROWS, OWN_LENGTH, "drift")
    assert list(drift) == list(metrics(output, "eval_loss")) and drift[0] == 0 and drift[4] > 1e-3
    assert drift[4] == pytest.approx(mean_kl(base, merged(output), rows), rel=1e-3)
    assert f"drift on other text  {drift[4]:.3f} nats a token, which is " in capsys.readouterr().out

    assert cli.main(["eval", *flags(settings), "--seed", "7"]) == 0
    assert json.loads((output / "evaluations.jsonl").read_text())["eval_drift"] == pytest.approx(drift[4], rel=1e-3)


def test_a_chat_models_answers_count_for_half(settings, tmp_path):
    model = tiny.write_tokenizer(tiny.write_model(tmp_path / "model", num_hidden_layers=1), chat_template=tiny.TEMPLATE)
    base, tokenizer = stock.load(model), Tokenizer.from_file(str(model / "tokenizer.json"))
    prompts = [tokenizer.encode(f"[user]{text}</s>[assistant]").ids for text in REQUESTS]

    def answers(end):
        generators = [seeding.generator(0, "answers", number) for number in range(len(prompts))]
        return [stock.sampled(base, ids, ANSWER_LENGTH, own, end) for ids, own in zip(prompts, generators, strict=True)]

    end = answers(None)[0]["input_ids"][-5]  # The first answer is to end early.
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    output = run(SFT, settings, model_name_or_path=model, learning_rate=2e-2, evaluation_strategy="no")
    tuned, texts = merged(output), (stock.own_text(base, OWN_ROWS, OWN_LENGTH, "drift"), answers(end))
    expected = np.mean([mean_kl(base, tuned, rows) for rows in texts])
    assert metrics(output, "eval_drift")[4] == pytest.approx(expected, rel=1e-3)


def test_only_a_chat_format_that_the_start_knows_is_watched(settings, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trainer.drift.OWN_LENGTH", 1)
    monkeypatch.setattr("trainer.drift.ANSWER_LENGTH", 1)

    def printed(name, template, **keys):
        model = tiny.write_model(tmp_path / f"{name}-model", num_hidden_layers=1)
        keys |= {"model_name_or_path": tiny.write_tokenizer(model, chat_template=template), "max_steps": 1}
        run(SFT, settings, output_dir=tmp_path / name, **keys)
        return "".join(capsys.readouterr())

    with_chats, without, file = "drift on other text and chats  ", "drift on other text  ", tmp_path / "chat.jinja"
    file.write_text(tiny.TEMPLATE)
    assert without in printed("taught", None, chat_template=file)
    assert with_chats in printed("copied", tiny.TEMPLATE, chat_template=file)
    assert with_chats in printed("onward", None, init_adapter_path=tmp_path / "taught")
    assert with_chats in printed("peft", None, init_adapter_path=export(tmp_path / "taught", "peft", tmp_path / "out"))
    assert without in printed("unlearned", tiny.TEMPLATE, new_special_tokens=["[user]"])
    strict = printed("strict", "{{ raise_exception('a system prompt is needed') }}")
    assert without in strict and "eval_drift covers no chats" in strict


def test_on_a_file_it_counts_from_where_the_run_went_on(llama, settings, tmp_path):
    rows, other = tiny.token_rows(11, seed=9), tmp_path / "other.jsonl"
    other.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings |= {"drift_dataset_name_or_path": other, "learning_rate": 1e-2}
    first = run(SFT, settings, lora_init="lora_one", loraga_stable_gamma=16)
    second = run(SFT, settings, init_adapter_path=first, output_dir=tmp_path / "second")
    models = stock.load(llama), merged(first), merged(second)
    assert metrics(first, "eval_drift")[0] > 1e-4  # This init takes a step of its own.
    for output, before, after in ((first, *models[:2]), (second, *models[1:])):
        assert metrics(output, "eval_drift")[4] == pytest.approx(mean_kl(before, after, rows), rel=1e-3)


def test_it_changes_nothing_else_and_can_be_turned_off(settings, tmp_path):
    settings |= {"lora_dropout": 0.2}
    on, off = run(SFT, settings), run(SFT, settings, eval_drift=False, output_dir=tmp_path / "off")
    assert metrics(on, "loss") == metrics(off, "loss") and not metrics(off, "eval_drift")


def test_a_file_that_cannot_serve_is_refused_before_training(settings, data, tmp_path, capsys):
    assert status(SFT, settings, drift_dataset_name_or_path=tmp_path / "missing.jsonl") == 2
    assert "drift_dataset_name_or_path" in capsys.readouterr().err
    assert status(SFT, settings, drift_dataset_name_or_path=data / "dev.jsonl", do_eval=False) == 2
    assert "drift_dataset_name_or_path needs evaluation" in capsys.readouterr().err
