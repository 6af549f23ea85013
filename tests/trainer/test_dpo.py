"""`loraga dpo` from end to end. tests/peers/test_preferences.py compares its losses with TRL's."""

import math
import shutil

import numpy as np
import pytest

from loraga import cli
from tests.support import tiny
from tests.support.commands import DPO, SFT, adapter_factors, flags, metrics, run, status
from trainer.divergence import DivergenceError, PreferenceGuard
from trainer.dpo import loop

KEYS = ["loss", "accuracy", "margin", "chosen_log_prob", "rejected_log_prob", "chosen_nll"]
pytestmark = pytest.mark.settings(eval_split=5, loraga_init_samples=7, target_modules=["v_proj", "down_proj"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Eleven pairs are left to train on, so an epoch has a step of eight and a step of three."""
    return tiny.write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", tiny.pair_rows(16, seed=1))


@pytest.fixture
def scored(monkeypatch):
    """Each pair that gets a forward pass of its own, and whether that is the reference's."""
    seen, is_reference, log_probs, score = [], [False], loop.log_probs, loop.Reference._score

    def noted(run, pairs, *rest):
        seen.extend((is_reference[0], pair.input_ids.tobytes()) for pair in pairs)
        return log_probs(run, pairs, *rest)

    def as_reference(*arguments):
        is_reference[0] = True
        values = score(*arguments)
        is_reference[0] = False
        return values

    monkeypatch.setattr(loop, "log_probs", noted)
    monkeypatch.setattr(loop.Reference, "_score", as_reference)
    return seen


def test_a_default_run_learns_scores_the_reference_once_and_resumes_exactly(settings, scored, tmp_path, capsys):
    settings |= {"learning_rate": "auto", "max_steps": 6, "save_steps": 3, "eval_steps": 3}
    output = run(DPO, settings)
    references = [pair for is_reference, pair in scored if is_reference]
    assert len(references) == len(set(references)) == 16
    lines = tiny.read_jsonl(output / "metrics.jsonl")
    assert [lines[0]["eval_loss"], lines[1]["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert lines[0]["eval_accuracy"] == lines[1]["accuracy"] == 0.5
    assert lines[6]["eval_accuracy"] == 1 and lines[6]["eval_margin"] > 0.5 and lines[6]["eval_loss"] < 0.67
    gains = [lines[6][key] - lines[0][key] for key in ("eval_chosen_log_prob", "eval_rejected_log_prob")]
    assert gains[0] - gains[1] == pytest.approx(lines[6]["eval_margin"], abs=1e-3)
    assert f"held-out loss  0.6931 before, {lines[6]['eval_loss']:.4f} after" in capsys.readouterr().out
    assert (output / "loss.png").exists()

    resumed = shutil.copytree(output, tmp_path / "resumed", ignore=shutil.ignore_patterns("adapter", "checkpoint-6"))
    run(DPO, settings, output_dir=resumed)  # This is in the middle of the second epoch.
    assert tiny.read_jsonl(resumed / "metrics.jsonl") == lines
    np.testing.assert_equal(adapter_factors(resumed / "adapter"), adapter_factors(output / "adapter"))

    # The config has no key of DPO's own, so these commands tell from the rows what kind of run it is.
    held_out = {"eval_split": None, "eval_dataset_name_or_path": output / "held_out.jsonl"}
    assert cli.main(["eval", *flags(settings | held_out)]) == 0
    (line,) = tiny.read_jsonl(output / "evaluations.jsonl")
    assert [line[f"eval_{key}"] for key in KEYS] == [lines[6][f"eval_{key}"] for key in KEYS]
    assert cli.main(["preview", *flags(settings)]) == 0
    assert cli.main(["compare", str(output), "--metric", "margin", "--output", str(tmp_path / "margin.png")]) == 0
    printed = capsys.readouterr().out
    assert "11 pairs to train on" in printed and "Rejected:" in printed and "best held-out margin" in printed


def test_a_loss_without_a_reference_computes_none_and_an_init_belongs_to_its_loss(settings, scored, capsys):
    settings |= {"loss_type": "simpo", "max_steps": 2, "save_strategy": "no", "do_predict": True, "max_new_tokens": 2}
    output = run(DPO, settings)
    assert scored and not any(is_reference for is_reference, _ in scored)
    margins = metrics(output, "eval_margin")
    assert margins[2] > margins[0]
    chosen = [row["messages"][-1]["content"] for row in tiny.read_jsonl(output / "held_out.jsonl")]
    assert [line["answer"] for line in tiny.read_jsonl(output / "predictions.jsonl")] == chosen
    shutil.rmtree(output / "adapter")
    assert status(DPO, settings, loss_type="orpo") == 2
    assert "loss_type was simpo and is now orpo" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "keys", "message"),
    [
        (SFT, {}, "Train on pairs with `loraga dpo`"),
        (SFT, {"beta": 0.2}, "beta is a key of loraga dpo only"),
        (DPO, {"pref_beta": 0.2}, "Here it is called beta"),
        (DPO, {"loss_type": "ipo", "label_smoothing": 0.1}, "ipo has no label_smoothing"),
    ],
)
def test_mistakes(settings, capsys, module, keys, message):
    assert status(module, settings | keys) == 2
    assert message in capsys.readouterr().err


def test_lost_chosen_answers_are_a_divergence_unless_the_loss_has_fallen(capsys):
    first = {"loss": 0.69, "chosen_nll": 2.0}
    guard = PreferenceGuard(first)
    for step in range(2, 9):
        guard.check_step({"loss": 0.1, "chosen_nll": 6.0}, step, is_last=False)
    assert capsys.readouterr().err.count("may stop writing them") == 1
    guard = PreferenceGuard(first)
    for step, chosen_nll in enumerate([9.0, 9.0, 9.0, 2.5, 9.0, 9.0, 9.0], 2):  # Hard pairs can make three such steps.
        guard.check_step({"loss": 2.0, "chosen_nll": chosen_nll}, step, is_last=False)
    with pytest.raises(DivergenceError, match="from 2 to 9, and the loss from 0.69 to 2"):
        guard.check_step({"loss": 2.0, "chosen_nll": 9.0}, 9, is_last=False)


def test_pairs_of_two_forms_are_mixed_on_a_quantized_base(settings, data, tmp_path):
    rows = [
        {"src": [row["prompt"]], "tgt": [], "response": [row["rejected"], row["chosen"]], "sort": [0, 1]}
        for row in tiny.pair_rows(6, seed=2)
    ]
    files = [str(data), str(tiny.write_jsonl(tmp_path / "ranked.jsonl", rows))]
    keys = {"dataset_name_or_path": files, "dataset_weights": [1, 3], "weight_quantize_algo": "nf4", "max_steps": 2}
    output = run(DPO, settings | keys)
    loss, first, second = (metrics(output, f"eval_{name}loss")[2] for name in ("", "pairs_", "ranked_"))
    assert loss == pytest.approx(0.25 * first + 0.75 * second) and max(first, second) < math.log(2)


def test_a_run_with_named_columns_is_evaluated_on_pairs_and_its_held_out_rows_can_be_answered(settings, tmp_path):
    settings |= {"src_field": "prompt", "tgt_field": "chosen", "max_steps": 1}
    output = run(DPO, settings)
    assert cli.main(["eval", *flags(settings), "--adapter", "none"]) == 0
    assert metrics(output / "base", "eval_loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    keys = {"adapter": output, "input": output / "held_out.jsonl", "output": tmp_path / "answers.jsonl"}
    assert cli.main(["generate", *flags(keys), "--max_new_tokens", "1"]) == 0
    assert len(tiny.read_jsonl(keys["output"])) == 5


def test_its_adapter_is_scored_on_rows_with_one_answer(settings, tmp_path):
    adapter = run(DPO, settings, max_steps=1)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": f"say {n}", "tgt": "a"} for n in range(16)])
    settings |= {"dataset_name_or_path": rows, "output_dir": tmp_path / "scores"}
    assert cli.main(["eval", *flags(settings), "--adapter", str(adapter)]) == 0
    (line,) = tiny.read_jsonl(next(tmp_path.glob("scores/*.jsonl")))
    assert "eval_exact_match" in line and "eval_margin" not in line
