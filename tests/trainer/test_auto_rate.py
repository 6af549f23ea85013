"""`learning_rate: auto`. How near it comes to the best rate is a matter for tools.compare_inits."""

import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from loraga.config.rates import AutoRate, Effect, RunSize
from loraga.data.batches.prefixes import without_instructions
from loraga.data.batches.rows import Pair, Row, Sample
from tests.support import stock, tiny
from tests.support.commands import INIT, SFT, assert_same_run, init_factors, manifest, metrics, run, status, training

pytestmark = pytest.mark.settings(learning_rate="auto", optim="adamw", loraga_stable_gamma=64)


def final_states(model, rows):
    with paddle.no_grad():
        states = [model.llama(input_ids=paddle.to_tensor([row["input_ids"]]))[0][0, :-1].numpy() for row in rows]
    return np.concatenate(states)[np.concatenate([row["labels"][1:] for row in rows]) != -100]


def holding(labels, rows):
    """The first 4 to 16 rows, as many as it takes to hold this many labels."""
    counts = [sum(label != -100 for row in rows[:count] for label in row["labels"][1:]) for count in range(17)]
    return rows[: next((count for count in range(4, 16) if counts[count] >= labels), 16)]


def change_of(llama, updates, size, rows):
    model = stock.load(llama)
    before = final_states(model, rows)
    for name, update in updates.items():
        weight = model.state_dict()[f"{name}.weight"]
        weight.set_value((weight.numpy() + 4 * size * update).astype("float32"))  # s is 4.
    return (np.linalg.norm(final_states(model, rows) - before, axis=1) / np.linalg.norm(before, axis=1)).mean()


def test_the_measured_effect_is_that_of_a_sign_step_on_the_stock_model(settings, llama, data):
    output = run(INIT, settings, lora_plus_scale=2)
    rows = [tiny.read_jsonl(data / "train.jsonl")[index] for index in manifest(output)["sample"]["rows"]]
    factors, linear, product = init_factors(output), {}, {}
    stepped, probed = holding(48, rows), holding(96, rows[::-1])
    for name, gradient in stock.dense_gradients(stock.load(llama), stepped).items():
        a, b = factors[f"{name}.lora_A"], factors[f"{name}.lora_B"]
        step_a, step_b = -np.sign(gradient @ b.T), -2 * np.sign(a.T @ gradient)
        linear[name], product[name] = step_a @ b + a @ step_b, step_a @ step_b
    rate = manifest(output)["learning_rate"]
    for term, updates in (("linear", linear), ("product", product)):
        assert change_of(llama, updates, 0.1 / rate[term], probed) == pytest.approx(0.1, rel=0.05)  # It's not linear.
    change = rate["linear"] * rate["trial_rate"] + rate["product"] * rate["trial_rate"] ** 2
    assert change == pytest.approx(rate["change"], rel=0.01)


def test_after_the_whitened_init_it_is_that_of_the_stored_first_step(settings, llama, data, monkeypatch):
    monkeypatch.setattr("loraga.job.start.measure_step", None)  # It would take two backward passes.
    output = run(INIT, settings, lora_init="whitened", optim="whitened", lora_plus_scale=2)
    rows = [tiny.read_jsonl(data / "train.jsonl")[index] for index in manifest(output)["sample"]["rows"]]
    factors, stored = init_factors(output), load_file(output / "init" / "whitening.safetensors")
    names, rate = manifest(output)["modules"], manifest(output)["learning_rate"]
    updates = {name: -2 * factors[f"{name}.lora_A"] @ stored[f"{name}.lora_B.first_step"] for name in names}
    assert change_of(llama, updates, 0.1 / rate["linear"], holding(96, rows[::-1])) == pytest.approx(0.1, rel=0.05)
    assert rate["linear"] * rate["trial_rate"] == pytest.approx(0.36, rel=0.01)


def test_instructions_that_all_rows_share_count_for_half_in_it(settings, llama, data, tmp_path):
    def behind(instructions, rows):
        lead = {"input_ids": instructions, "labels": [-100] * len(instructions)}
        return [{key: lead[key] + row[key] for key in lead} for row in rows]

    plain, instructions = tiny.read_jsonl(data / "train.jsonl"), list(range(10, 34))
    path = tiny.write_jsonl(tmp_path / "instructed.jsonl", behind(instructions, plain))
    output = run(INIT, settings, lora_init="whitened", optim="whitened", dataset_name_or_path=path)
    probed = holding(96, [plain[index] for index in manifest(output)["sample"]["rows"]][::-1])
    factors, stored = init_factors(output), load_file(output / "init" / "whitening.safetensors")
    names, rate = manifest(output)["modules"], manifest(output)["learning_rate"]
    updates = {name: -factors[f"{name}.lora_A"] @ stored[f"{name}.lora_B.first_step"] for name in names}
    size = 0.1 / rate["linear"]
    whole, bare = (change_of(llama, updates, size, behind(lead, probed)) for lead in (instructions, [10, 31, 32, 33]))
    assert whole == pytest.approx(0.1, rel=0.05) and rate["prompt_factor"] != pytest.approx(1, rel=0.06)
    assert rate["prompt_factor"] == pytest.approx((whole / bare) ** 0.5, rel=0.03)
    assert f"{rate['prompt_factor']:.2f} for the instructions" in (output / "init" / "report.html").read_text()

    def factor_on_other_rows(name, **keys):
        keys |= {"dataset_name_or_path": path, "output_dir": tmp_path / name, "seed": 7, "max_steps": 1}
        return training(run(SFT, settings | keys, optim="whitened"))["auto_rate"]["prompt_factor"]

    # Those rows take a trial step of their own. Only the whitened init's is discounted.
    assert factor_on_other_rows("reused", lora_init="whitened", loraga_init_path=output / "init") != 1
    assert factor_on_other_rows("default", lora_init="lora_ga") == 1


@pytest.mark.parametrize("effect", [0.0, float("nan")])
def test_a_step_needs_an_effect_without_the_instructions_too(settings, monkeypatch, capsys, effect):
    monkeypatch.setattr("loraga.estimate.trial._bare_linear", lambda *unused: effect)
    assert status(SFT, settings, lora_init="whitened", optim="whitened", max_steps=1) == 2
    assert "found no finite effect" in capsys.readouterr().err


def test_only_a_start_that_most_prompts_share_counts_as_instructions():
    def row(*prompt, answer=99):
        return Row.from_aligned([*prompt, answer], [-100] * len(prompt) + [answer])

    def cut(*rows):
        bare = without_instructions(Sample(list(range(len(rows))), list(rows)))
        return bare and [[part.input_ids.tolist() for part in row.parts] for row in bare.rows]

    one, two, odd = row(*range(7), 10, 11), row(*range(7), 20, 21), row(0, 1, 30, 31, 32, 33, 34, 35, 36)
    bare_one, bare_two = [0, 4, 5, 6, 10, 11], [0, 4, 5, 6, 20, 21]
    assert cut(one, odd, two) == [[bare_one], [odd.input_ids.tolist()], [bare_two]]
    assert cut(Pair.of(one, one), Pair.of(two, two)) == [[bare_one] * 2, [bare_two] * 2]
    assert cut(one, two, odd, row(40, 41)) is None  # Half is not most.
    assert cut(row(0, 1, 2, 3, 10, 11), row(0, 1, 2, 3, 20, 21)) is None  # Those four would all be kept.
    assert cut(one) is None and cut(one, row(*range(7), 10, 11, answer=98)) is None  # That is the question itself.
    assert cut(*(Row.from_aligned(text, text) for text in ([*range(9), 10], [*range(9), 20]))) is None


def test_factors_that_start_small_get_the_rate_that_suits_them_once_grown(settings, tmp_path):
    def rate(gamma):
        keys = {"optim": "whitened", "loraga_stable_gamma": gamma, "output_dir": tmp_path / str(gamma)}
        return manifest(run(INIT, settings | keys))["learning_rate"]

    large, small, smaller = rate(1), rate(10**8), rate(10**10)
    assert large["init_factor"] == 1 and large["value"] < small["value"] == pytest.approx(smaller["value"], rel=0.1)
    assert small["product"] * (small["trial_rate"] * small["init_factor"]) ** 2 == pytest.approx(0.022, rel=0.02)


def test_it_is_printed_stored_and_used_and_changes_nothing_else(settings, tmp_path, capsys):
    keys = {"max_steps": -1, "num_train_epochs": 1.34, "save_steps": 2, "lora_dropout": 0.1}
    output = run(INIT, settings | keys)
    rate = manifest(output)["learning_rate"]
    assert (rate["rows"], rate["steps"]) == (8, 4)
    assert f"chose {rate['value']:g}" in (output / "init" / "report.html").read_text()
    run(SFT, settings | keys)
    assert capsys.readouterr().out.count(f"learning_rate: auto chose {rate['value']:g}.") == 2
    assert_same_run(output, run(SFT, settings | keys, learning_rate=rate["value"], output_dir=tmp_path / "b"), 1e-6)

    shutil.rmtree(output / "init")
    run(SFT, settings | keys, max_steps=6, lr_scheduler_type="constant")
    assert f"keeps the checkpoint's {rate['value']:g}" in capsys.readouterr().out
    assert metrics(output, "learning_rate")[6] == rate["value"]


def test_the_standard_init_gets_a_lower_rate_at_a_larger_scale(settings, tmp_path):
    keys = {"lora_init": "standard", "max_steps": 1}
    outputs = [run(SFT, settings | keys, lora_alpha=alpha, output_dir=tmp_path / str(alpha)) for alpha in (8, 128)]
    small, large = (metrics(output, "learning_rate")[1] for output in outputs)
    assert 4 < small / large < 16  # These are the ratios for the product term alone and for the linear term alone.


@pytest.mark.parametrize("method", ["standard", "whitened"])
def test_the_init_command_prints_it_even_if_there_is_nothing_to_estimate(settings, capsys, method):
    for steps in (4, 400):
        run(INIT, settings, lora_init=method, max_steps=steps)
        assert f"for {steps} steps" in capsys.readouterr().out


def test_rows_without_a_label_add_no_steps(settings, data, tmp_path):
    rows = tiny.read_jsonl(data / "train.jsonl")[:8]
    rows += [row | {"labels": [-100] * len(row["labels"])} for row in rows] * 9
    (tmp_path / "few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"dataset_name_or_path": tmp_path / "few.jsonl", "max_steps": -1, "loraga_init_samples": 64}
    assert manifest(run(INIT, settings | keys))["learning_rate"]["steps"] == 1


def test_smaller_batches_longer_runs_and_rollouts_get_lower_rates():
    sizes = [RunSize(256, 40), RunSize(16, 40), RunSize(4, 40), RunSize(4, 400), RunSize(4, 400, adjusts_policy=True)]
    rates = [AutoRate("adamw", Effect(1000, 0), size).value for size in sizes]
    assert rates[1] == 1e-3 and rates == sorted(set(rates), reverse=True)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"learning_rate": "automatic"}, "a valid number, or 'auto'"),
        ({"optim": "muon"}, "'adamw' or 'whitened'"),
        ({"lr_scheduler_type": "polynomial", "lr_end": 10.0}, "lr_end must be below learning_rate, for which auto"),
    ],
)
def test_mistakes_are_named(settings, capsys, keys, cause):
    assert status(SFT, settings | keys, lora_init="standard") == 2
    assert cause in capsys.readouterr().err
