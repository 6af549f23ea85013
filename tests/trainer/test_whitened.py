"""The whitened init and optimizer, against stock PaddleNLP with dense autograd and NumPy."""

import json
import shutil
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import Mock

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel
from paddlenlp.trainer import Trainer
from safetensors.numpy import load_file, save_file

import loraga
from loraga import seeding
from tests.support import dense, stock, tiny
from tests.support.commands import (
    INIT,
    SFT,
    adapter_factors,
    assert_same_run,
    init_factors,
    manifest,
    metrics,
    run,
    status,
    worst_error,
)

# Every step and the sample take all 21 rows.
KEYS = {"lora_init": "whitened", "loraga_init_samples": 64, "per_device_train_batch_size": 8, "save_steps": 2}
RATE = 5e-3


@pytest.fixture(scope="module")
def rows(data):
    return tiny.read_jsonl(data / "train.jsonl")


@pytest.fixture(scope="module")
def trained(llama, data, tmp_path_factory):
    keys = {"learning_rate": RATE, "weight_decay": 0.5, "lora_plus_scale": 2, "max_grad_norm": 0.05}
    settings = tiny.settings(llama, data, tmp_path_factory.mktemp("whitened")) | KEYS | keys
    return run(SFT, settings), settings


def stored_whitening(output):
    return load_file(output / "init" / "whitening.safetensors")


def inputs_and_output_gradients(model, rows):
    """For each linear layer, x and dy of the tokens that have a gradient."""
    seen = {}
    for name, layer in model.named_sublayers():
        if name.endswith("_proj"):

            def keep(layer, inputs, output, name=name):
                x = inputs[0].numpy()[0]
                output.register_hook(lambda dy: seen.setdefault(name, []).append((x, dy.numpy().reshape(len(x), -1))))

            layer.register_forward_post_hook(keep)
    stock.loss(model, rows).backward()
    joined = {name: [np.concatenate(s).astype("float64") for s in zip(*p, strict=True)] for name, p in seen.items()}
    return {name: [side[np.abs(pair[1]).max(1) > 1e-15] for side in pair] for name, pair in joined.items()}


def test_the_init_is_the_top_of_the_densely_whitened_gradient(trained, llama, rows):
    output, _ = trained
    stored, factors, levels, paces = stored_whitening(output), init_factors(output), {}, {}
    for name, (x, dy) in inputs_and_output_gradients(stock.load(llama), rows).items():
        widths = [min(48, side.shape[1] // 4) for side in (x, dy)]
        tests = [seeding.gaussian((z.shape[1], k), 42, "curvature", k) for z, k in zip((x, dy), widths, strict=True)]
        p, x_level, prior = dense.whitening(x, tests[0], 0.5)
        q, dy_level, _ = dense.whitening(dy, tests[1], 0.3, prior)
        levels[name] = x_level * dy_level
        found = [dense.stored_whitening(stored, f"{name}.lora_{which}") for which in "AB"]
        pace = paces[name] = np.trace(found[0]) / np.trace(p)
        assert worst_error(dict(enumerate(found)), {0: pace * p, 1: pace * q}) < 1e-3, name

        whitened = p.T @ x.T @ dy @ q / np.sqrt(len(x) * levels[name])
        values = np.linalg.svd(whitened, compute_uv=False)[:4]
        np.testing.assert_allclose(manifest(output)["modules"][name]["singular_values"][:4], values, rtol=5e-3)
        left = np.linalg.solve(p, factors[f"{name}.lora_A"] * 3**0.5)
        right = np.linalg.solve(q, stored[f"{name}.lora_B.first_step"].T) / (pace * 1.5 * len(q) ** 0.5)
        np.testing.assert_allclose(left.T @ left, np.eye(4), atol=2e-3)
        np.testing.assert_allclose(left.T @ whitened @ right, np.diag(values), atol=5e-3 * values[0])
        assert not factors[f"{name}.lora_B"].any()
    typical = geometric_mean(levels.values())
    expected = {name: np.clip((typical / level) ** 0.3, 1 / 4, 4) for name, level in levels.items()}
    assert len(paces) == 14 and paces == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("method", ["whitened", "standard"])
def test_other_text_joins_the_inputs_moments(settings, llama, rows, monkeypatch, capsys, method):
    monkeypatch.setattr("loraga.job.start.OTHER_ROWS", 6)
    settings |= KEYS | {"lora_init": method, "optim": "whitened", "max_steps": 1}
    output, other_rows = run(SFT, settings, keep_other_text=2), stock.own_text(stock.load(llama), 6, 12, "whitening")
    stored = load_file(output / "checkpoint-1" / "whitening.safetensors")
    other = inputs_and_output_gradients(stock.load(llama), other_rows)
    task_tokens = sum(len(row["input_ids"]) - 1 for row in rows)
    for name, (x, _) in inputs_and_output_gradients(stock.load(llama), rows).items():
        width, added = min(48, x.shape[1] // 4), other[name][0].T @ other[name][0] * 2 * task_tokens / (6 * 12)
        test = seeding.gaussian((x.shape[1], width), 42, "curvature", width)
        found = dense.stored_whitening(stored, f"{name}.lora_A")
        errors = []
        alone, _, prior = dense.whitening(x, test, 0.5)  # Other text must not hide how narrow the task is.
        for p in (dense.whitening(x, test, 0.5, prior, added=added)[0], alone):
            errors.append(worst_error({0: found}, {0: p * np.trace(found) / np.trace(p)}))
        assert errors[0] < 1e-3 < 0.1 * errors[1], name
    assert status(SFT, settings, max_steps=2) == 2 and "keep_other_text was 2.0" in capsys.readouterr().err


def test_a_wide_enough_sketch_gives_the_same_init(trained, tmp_path):
    output, settings = trained
    sketched = run(INIT, settings, output_dir=tmp_path, loraga_estimator="sketch")
    assert worst_error(init_factors(sketched), init_factors(output)) < 1e-2


def test_training_takes_the_dense_steps_and_exports_at_rank_r(trained, llama, data, rows):
    output, _ = trained
    model, stored = stock.with_lora(stock.load(llama)), stored_whitening(output)
    factors = {name: p for name, p in model.model.state_dict().items() if ".lora_" in name}
    for name, value in init_factors(output).items():
        factors[name].set_value(value)
    steppers = {name: dense.Stepper(dense.stored_whitening(stored, name)) for name in factors}
    assert metrics(output, "loss")[1] == pytest.approx(float(stock.loss(stock.load(llama), rows)), rel=1e-5)
    for number in range(4):
        model.clear_gradients()
        stock.loss(model, rows).backward()
        norm = np.sqrt(sum(np.sum(p.grad.numpy() ** 2) for p in factors.values()))
        assert norm > 0.05 and metrics(output, "grad_norm")[number + 1] == pytest.approx(norm, rel=1e-3)
        for name, parameter in factors.items():
            is_b, gradient = name.endswith("B"), parameter.grad.numpy().astype("float64") * 0.05 / norm
            step = steppers[name].step(gradient.T).T if is_b else steppers[name].step(gradient)
            step = stored[f"{name}.first_step"] if is_b and number == 0 else step
            rate = RATE * (1 - number / 4) * (2 if is_b else 1)
            parameter.set_value((parameter.numpy() * (1 - 0.5 * rate) - rate * step).astype("float32"))
    assert worst_error(adapter_factors(output / "adapter"), {name: p.numpy() for name, p in factors.items()}) < 1e-3
    loaded = LoRAModel.from_pretrained(stock.load(llama), str(output / "adapter"))
    assert loaded.lora_config.r == 4
    np.testing.assert_allclose(stock.logits(loaded, rows[:2]), stock.logits(model, rows[:2]), atol=1e-3)


def test_a_checkpoint_resumes_without_the_init_but_not_with_another_optimizer(trained, tmp_path, capsys):
    output, settings = trained
    copy = shutil.copytree(output, tmp_path / "copy", ignore=shutil.ignore_patterns("adapter", "checkpoint-4", "init"))
    assert status(SFT, settings, output_dir=copy, optim="adamw") == 2
    assert "optim was whitened and is now adamw" in capsys.readouterr().err
    assert_same_run(run(SFT, settings, output_dir=copy), output, 1e-5)


def test_the_checkpoints_and_the_init_share_one_file_of_whitening(trained, tmp_path, monkeypatch, capsys):
    output, settings = trained
    files = [output / folder / "whitening.safetensors" for folder in ("init", "checkpoint-2", "checkpoint-4")]
    assert all(map(files[0].samefile, files))
    assert all(
        "moment" in name or "pow" in name for name in load_file(files[1].with_name("optimizer_state.safetensors"))
    )

    monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=PermissionError))  # Some file systems have no links.
    run(SFT, settings, output_dir=tmp_path, save_total_limit=1)
    copy = tmp_path / "checkpoint-4" / "whitening.safetensors"
    assert copy.read_bytes() == files[0].read_bytes()
    copy.unlink()
    assert status(SFT, settings, output_dir=tmp_path, max_steps=6) == 2 and str(copy) in capsys.readouterr().err


def test_an_init_without_its_whitening_is_refused(trained, tmp_path, capsys):
    output, settings = trained
    init, stored = shutil.copytree(output / "init", tmp_path / "init"), stored_whitening(output)
    del stored["llama.layers.1.mlp.up_proj.lora_B.scale"]
    save_file(stored, init / "whitening.safetensors")
    assert status(SFT, settings, output_dir=tmp_path / "out", loraga_init_path=init) == 2
    assert "lacks llama.layers.1.mlp.up_proj.lora_B.scale" in capsys.readouterr().err


def test_any_other_init_gets_the_same_whitening_from_a_pass_of_its_own(trained, tmp_path):
    output, settings = trained
    other = run(SFT, settings, output_dir=tmp_path, lora_init="standard", optim="whitened", max_steps=2)
    state = load_file(other / "checkpoint-2" / "whitening.safetensors")
    expected = {name: tensor for name, tensor in stored_whitening(output).items() if "first_step" not in name}
    assert worst_error(state, expected) < 1e-4
    assert metrics(other, "loss")[2] < metrics(other, "loss")[1]


def scripted(llama, rows, folder, **arguments):
    model = stock.with_lora(stock.load(llama), lora_plus_scale=2)
    args = stock.arguments(folder, per_device_train_batch_size=21, max_steps=4, **arguments)
    common = {"model": model, "args": args, "train_dataset": rows, "data_collator": stock.collate}
    init = loraga.LoRAGATrainer(**common, loraga_config=loraga.LoRAGAConfig(method="whitened")).initialize()
    return model, init, common


def test_a_stock_trainer_gets_the_commands_result_and_resumes(trained, llama, rows, tmp_path):
    for name, resume in (("whole", None), ("resumed", str(tmp_path / "checkpoint-2"))):
        with paddle.utils.unique_name.guard():  # A restarted script builds its layers anew.
            model, init, common = scripted(llama, rows, tmp_path, save_steps=2)
            schedule = paddle.optimizer.lr.LambdaDecay(RATE, lambda step: 1 - step / 4)
            clip = paddle.nn.ClipGradByGlobalNorm(0.05)
            optimizer = loraga.WhitenedOptimizer(model, schedule, weight_decay=0.5, grad_clip=clip)
            Trainer(**common, optimizers=(optimizer, schedule)).train(resume_from_checkpoint=resume)
            loraga.save_adapter(model, init, tmp_path / name)
        assert worst_error(adapter_factors(tmp_path / name), adapter_factors(trained[0] / "adapter")) < 1e-3


def test_loss_scaling_changes_nothing_and_an_overflow_skips_the_step(llama, rows, tmp_path):
    results = []
    for scales in ([1.0, 1.0], [1024.0, float("inf"), 512.0]):
        model, _, _ = scripted(llama, rows[:3], tmp_path)
        optimizer = loraga.WhitenedOptimizer(model, RATE)
        for scale in scales:  # This is what GradScaler does, which turns itself off on CPU.
            (stock.loss(model, rows[:3]) * scale).backward()
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.detach() / scale
            optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([scale == float("inf")]))
            optimizer.step()
            assert optimizer._get_auxiliary_var("found_inf") is (scale == float("inf"))
            optimizer.clear_grad(set_to_zero=False)
        results.append(stock.weights(model.model))
    assert worst_error(*results) < 1e-6


def test_16_bit_factors_keep_small_steps_and_idle_factors_come_to_rest(llama, rows, tmp_path):
    model, _, _ = scripted(llama, rows[:3], tmp_path)
    layer = model.model.llama.layers[0].mlp.up_proj
    layer.to(dtype="bfloat16")
    factor = layer.lora_A
    optimizer = loraga.WhitenedOptimizer(model, 1e-5, parameters=[factor])
    before, gradient = factor.astype("float32").numpy(), paddle.randn(factor.shape).astype("bfloat16")
    places = []
    for number in range(120):
        factor.grad = gradient if number < 100 else paddle.zeros_like(gradient)
        optimizer.step()
        places.append(optimizer._master_weights[factor.name].numpy())
    assert np.mean(factor.astype("float32").numpy() != before) > 0.5  # One step is far below the rounding.
    assert np.abs(places[-1] - places[-2]).max() < 1e-2 * np.abs(places[99] - places[98]).max()


def test_the_optimizer_needs_a_whitened_init(llama):
    with pytest.raises(loraga.InputError, match="needs a model with a whitened init"):
        loraga.WhitenedOptimizer(stock.with_lora(stock.load(llama)), RATE)


def test_the_optimizer_refuses_groups_and_a_whitening_of_other_modules(llama):
    model = stock.with_lora(stock.load(llama))
    with pytest.raises(loraga.InputError, match="not parameter groups"):
        loraga.WhitenedOptimizer(model, RATE, parameters=[{"params": model.parameters()}], whitening={})
    with pytest.raises(loraga.InputError, match=r"the whitening lacks llama\.layers\.0"):
        loraga.WhitenedOptimizer(model, RATE, whitening={})


def test_the_first_step_outlasts_a_warm_up_and_a_restart(trained, tmp_path):
    output, settings = trained
    settings = settings | {"output_dir": tmp_path, "warmup_steps": 1, "lr_scheduler_type": "constant_with_warmup"}
    run(SFT, settings, max_steps=1)
    shutil.rmtree(tmp_path / "init")
    moved = {
        name: b for name, b in adapter_factors(run(SFT, settings, max_steps=2) / "adapter").items() if "_B" in name
    }
    assert (
        worst_error(moved, {name: -2 * RATE * stored_whitening(output)[f"{name}.first_step"] for name in moved}) < 1e-4
    )


def test_settings_that_miss_the_method_are_pointed_out(trained, tmp_path, capsys):
    output, settings = trained
    settings = settings | {"loraga_init_path": output / "init", "max_steps": 1}
    run(SFT, settings, output_dir=tmp_path / "b", loraga_stable_gamma=1024)
    assert "whitened doesn't use loraga_stable_gamma" in capsys.readouterr().err


def test_it_brings_its_optimizer_and_rate_unless_they_are_set(settings):
    del settings["learning_rate"]
    output = run(SFT, settings | KEYS, max_steps=1)
    training = json.loads((output / "adapter" / "loraga.json").read_text())["training"]
    assert training["order"]["optim"] == "whitened" and training["settings"]["adam_beta1"] == 0.5
    assert metrics(output, "learning_rate")[1] == training["auto_rate"]["value"] == training["learning_rate"]
    keys = {"optim": "adamw", "learning_rate": 1e-3, "overwrite_output_dir": True}
    run(SFT, settings | KEYS | keys, max_steps=1)
    moved = adapter_factors(output / "adapter")["llama.layers.0.mlp.up_proj.lora_B"]
    assert np.median(np.abs(moved)) == pytest.approx(1e-3, rel=1e-2)  # This is Adam's first step.
