"""The sft command in one process."""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddlenlp.peft import LoRAModel

import loraga
from tests.support import stock, tiny
from tests.support.commands import (
    INIT,
    SFT,
    adapter_factors,
    assert_same_run,
    init_factors,
    metrics,
    run,
    status,
    worst_error,
)


@pytest.fixture(scope="module")
def finished_once(llama, data, tmp_path_factory):
    return run(SFT, tiny.settings(llama, data, tmp_path_factory.mktemp("finished")) | tiny.TWO_PASSES, save_steps=2)


@pytest.fixture
def finished(finished_once, settings):
    """`output_dir`, as a finished run with `settings` and two checkpoints has left it."""
    return Path(shutil.copytree(finished_once, settings["output_dir"]))


def snapshot(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name not in (".lock", "evaluations.jsonl")
    }


def test_follows_a_plain_adamw_loop_on_the_stock_model(settings, llama, data):
    """Every step takes all 21 rows, so the loop needs no knowledge of their order."""
    keys = {
        "per_device_train_batch_size": 7,
        "gradient_accumulation_steps": 3,
        "max_grad_norm": 0.5,
        "weight_decay": 0.1,
    }
    output = run(SFT, settings, **keys)
    model, rows = stock.with_lora(stock.load(llama)), tiny.read_jsonl(data / "train.jsonl")
    loraga.apply_init(model, output)
    factors = [p for p in model.parameters() if not p.stop_gradient]
    adam = paddle.optimizer.AdamW(
        1.0, parameters=factors, weight_decay=0.1, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.5)
    )
    for line in tiny.read_jsonl(output / "metrics.jsonl")[1:]:
        loss = stock.loss(model, rows)
        loss.backward()
        norm = float(sum((p.grad**2).sum() for p in factors)) ** 0.5
        rate = 1e-3 * (5 - line["step"]) / 4
        assert norm > 0.5
        assert [line["loss"], line["grad_norm"], line["learning_rate"]] == pytest.approx(
            [float(loss), norm, rate], rel=1e-4
        )
        adam.set_lr(rate)
        adam.step()
        adam.clear_grad()
    assert metrics(output, "eval_loss")[4] == pytest.approx(
        float(stock.loss(model, tiny.read_jsonl(data / "dev.jsonl"))), rel=1e-5
    )


@pytest.mark.parametrize(
    ("keys", "rank"),
    [
        ({}, 8),
        ({"rslora": False, "lora_dropout": 0.2}, 8),
        ({"target_modules": ["layers.[1].mlp.up_proj", "q_proj"]}, 8),
        ({"lora_init": "standard"}, 4),
        ({"lora_init": "lora_one"}, 4),
    ],
)
def test_stock_paddlenlp_loads_the_adapter_on_the_untouched_base(settings, llama, data, keys, rank, monkeypatch):
    from trainer.supervised import SFTTrainer

    trainers, fit = [], SFTTrainer.fit
    monkeypatch.setattr(SFTTrainer, "fit", lambda self: (trainers.append(self), fit(self)))
    output, rows = run(SFT, settings, learning_rate=1e-2, **keys), tiny.read_jsonl(data / "dev.jsonl")
    live, ids = trainers[0].run.decoder, paddle.to_tensor(rows[0]["input_ids"])
    trainer_logits = (live(input_ids=ids, position_ids=paddle.arange(len(ids))) @ live.lm_head.weight).numpy()

    loaded = LoRAModel.from_pretrained(stock.load(llama), str(output / "adapter"))
    assert loaded.lora_config.r == rank
    np.testing.assert_allclose(stock.logits(loaded, rows[:1]), trainer_logits, atol=1e-5)
    assert np.abs(stock.logits(stock.load(llama), rows[:1]) - trainer_logits).max() > 1e-2
    losses = metrics(output, "eval_loss")
    assert losses[4] == pytest.approx(float(stock.loss(loaded, rows)), rel=1e-5)
    if keys.get("lora_init") != "lora_one":
        assert losses[0] == pytest.approx(float(stock.loss(stock.load(llama), rows)), rel=1e-6)
    assert {path.suffix for path in output.rglob("*.*") if path.name != ".lock"} <= {
        ".json",
        ".jsonl",
        ".safetensors",
        ".html",
        ".png",
    }


def test_the_split_into_micro_batches_makes_no_difference(settings, tmp_path):
    other = run(SFT, settings, per_device_train_batch_size=8, gradient_accumulation_steps=1, output_dir=tmp_path / "b")
    assert_same_run(other, run(SFT, settings), 1e-4)


def test_a_longer_run_continues_and_keeps_the_earlier_adapter(settings, tmp_path):
    settings |= {"lr_scheduler_type": "constant", "save_steps": 2, "eval_steps": 2, "lora_dropout": 0.1}
    output = run(SFT, settings, max_steps=2)
    short = adapter_factors(output / "adapter")
    shutil.rmtree(output / "init")  # a checkpoint holds its own start
    run(SFT, settings, max_steps=7)
    assert_same_run(output, run(SFT, settings, max_steps=7, output_dir=tmp_path / "whole"), 1e-6)
    assert worst_error(adapter_factors(output / "adapter.earlier-1"), short) == 0
    assert not (output / "init").exists()


def test_a_run_that_died_after_its_last_checkpoint_only_saves(settings):
    output = run(SFT, settings, save_steps=4)
    before = snapshot(output)
    shutil.rmtree(output / "adapter")
    assert snapshot(run(SFT, settings, save_steps=4)) == before


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({}, 0, "already finished"),
        ({"do_train": False}, 0, "step 4: held-out loss"),
        ({"learning_rate": 0.01}, 2, "learning_rate was 0.001 and is now 0.01"),
        ({"max_steps": 2}, 2, "already past"),
        ({"max_steps": 9, "gradient_accumulation_steps": 1}, 2, "global batch size was 8 and is now 4"),
        ({"loraga_direction": "ArBr"}, 2, "loraga_direction was ArB2r and is now ArBr"),
        ({"loraga_init_samples": 12}, 2, "sampled tokens differ"),
        ({"lora_rank": 2}, 2, "lora_rank was 4"),
        ({"lora_init": "standard"}, 2, "lora_init was lora_ga"),
        ({"fuse_attention_qkv": True}, 2, "fuse_attention_qkv"),
    ],
)
def test_a_result_is_never_overwritten(settings, finished, capsys, change, code, message):
    before = snapshot(finished)
    capsys.readouterr()
    assert status(SFT, settings | {"save_steps": 2}, **change) == code
    assert message in "".join(capsys.readouterr()) and snapshot(finished) == before


def test_overwrite_output_dir_starts_afresh_and_spares_other_files(settings, tmp_path):
    output = run(SFT, settings, save_steps=1)
    (output / "notes.txt").write_text("mine")
    changed = settings | {"lora_rank": 2, "max_steps": 2, "save_steps": 2}
    assert_same_run(run(SFT, changed, overwrite_output_dir=True), run(SFT, changed, output_dir=tmp_path / "new"), 1e-6)
    assert sorted(path.name for path in output.glob("[a-z]*")) == [
        "adapter",
        "checkpoint-2",
        "init",
        "loss.png",
        "metrics.jsonl",
        "notes.txt",
    ]


def test_an_init_is_reused_or_named(settings, tmp_path, capsys):
    first = run(INIT, settings)
    before = snapshot(first)
    run(INIT, settings)
    run(SFT, settings)
    assert capsys.readouterr().out.count("Reusing") == 2 and before.items() <= snapshot(first).items()

    other = settings | {
        "loraga_init_path": first / "init",
        "loraga_stable_gamma": 4,
        "output_dir": tmp_path / "b",
        "save_steps": 4,
    }
    assert_same_run(run(SFT, other), first, 1e-6)
    assert status(SFT, other, max_steps=5) == 0
    assert status(SFT, other, lora_alpha=3, output_dir=tmp_path / "c") == 2
    assert "the scale s was 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    "file",
    [
        "init/init.safetensors",
        "init/manifest.json",
        "checkpoint-4/peft_model-00001-of-00001.safetensors",
        "checkpoint-4/optimizer_state.safetensors",
        "checkpoint-4/loraga.json",
    ],
)
def test_a_truncated_file_is_named(settings, finished, capsys, file):
    path = finished / file
    path.write_bytes(path.read_bytes()[:-9])
    assert status(SFT, settings, max_steps=6) == 2
    assert f"{path} is truncated" in capsys.readouterr().err


def test_the_best_checkpoint_is_kept_and_becomes_the_adapter(settings):
    keys = {
        "max_steps": 12,
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
    }
    output = run(SFT, settings, learning_rate=0.02, **keys)  # it overfits the random rows
    losses = {step: loss for step, loss in metrics(output, "eval_loss").items() if step}
    best = min(losses, key=losses.get)
    assert best != 12 and {path.name for path in output.glob("checkpoint-*")} == {
        f"checkpoint-{best}",
        "checkpoint-12",
    }
    assert worst_error(adapter_factors(output / "adapter"), adapter_factors(output / f"checkpoint-{best}")) == 0


def test_epochs_and_sparse_logging(settings):
    keys = {
        "max_steps": -1,
        "num_train_epochs": 2,
        "evaluation_strategy": "epoch",
        "save_strategy": "epoch",
        "logging_steps": 2,
    }
    output = run(SFT, settings, **keys)
    assert list(metrics(output, "loss")) == [2, 4, 6] and list(metrics(output, "eval_loss")) == [0, 3, 6]
    assert [line["step"] for line in tiny.read_jsonl(output / "metrics.jsonl")] == [0, 2, 3, 4, 6]
    assert json.loads((output / "checkpoint-3" / "loraga.json").read_text())["training"]["step"] == 3


def test_gpu_settings_run_in_float32_on_cpu_and_say_so(settings, tmp_path, capsys):
    output = run(INIT, settings, bf16=True, fp16_opt_level="O2", use_flash_attention=True)
    assert capsys.readouterr().out.count("On CPU, bf16 and use_flash_attention can't be used") == 1
    assert worst_error(init_factors(output), init_factors(run(INIT, settings, output_dir=tmp_path / "b"))) == 0


def test_divergence_stops_the_run_and_spares_the_checkpoints(settings, capsys):
    assert status(SFT, settings, learning_rate=1e25, save_steps=1, max_steps=8) == 1
    assert "Lower learning_rate" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{"bf16": True, "fp16_opt_level": "O2", "use_flash_attention": True}, {"fp16": True}])
def test_mixed_precision_stays_near_float32(settings, tmp_path, keys):
    if not paddle.device.cuda.device_count():
        pytest.skip("needs a GPU")
    mixed, exact = (
        run(SFT, settings, device="gpu", **keys),
        run(SFT, settings, device="gpu", output_dir=tmp_path / "b"),
    )
    np.testing.assert_allclose(list(metrics(mixed, "loss").values()), list(metrics(exact, "loss").values()), rtol=2e-2)


def test_zero_padding_counts_sequences_and_keeps_rows_apart(settings, data, tmp_path):
    """The 21 rows fill 4 sequences of 200 tokens at most, so a step of 4 takes them all."""
    whole = run(
        SFT,
        settings,
        per_device_train_batch_size=21,
        gradient_accumulation_steps=1,
        output_dir=tmp_path / "b",
    )
    assert_same_run(run(SFT, settings, zero_padding=True, max_length=200, per_device_train_batch_size=2), whole, 1e-4)


def test_a_stock_paddlenlp_recipe_runs_with_only_its_paths_changed(llama, tmp_path, capsys):
    from loraga.config.files import read_config_file
    from tests.support.commands import ROOT

    (tmp_path / "data").mkdir()
    for name, count in (("train.json", 40), ("dev.json", 4)):
        tiny.write_jsonl(
            tmp_path / "data" / name, [{"src": f"{n} + 1 =", "tgt": f"it is {n + 1}"} for n in range(count)]
        )
    recipe = ROOT / "tests" / "trainer" / "paddlenlp_recipe.json"
    assert read_config_file(recipe)["metric_for_best_model"] == "accuracy"
    paths = {
        "model_name_or_path": llama,
        "dataset_name_or_path": tmp_path / "data",
        "output_dir": tmp_path / "out",
    }
    output = run(SFT, {"config": recipe} | paths)
    assert "s = 2\n" in capsys.readouterr().out and list(metrics(output, "eval_accuracy")) == [0, 3, 6, 9]
    assert (output / "adapter" / "lora_config.json").exists()


def test_accuracy_and_exact_match_are_those_of_the_likeliest_tokens(settings, llama, tmp_path):
    model, rows = stock.load(llama), tiny.token_rows(6, seed=6)
    for index, row in enumerate(rows):  # two labels a row: the model's own choices, with 0, 1 or 2 of them spoiled
        choices = stock.logits(model, [row]).argmax(-1)[-3:-1] + (np.arange(2) < index % 3)
        row["labels"] = [-100] * (len(row["input_ids"]) - 2) + (choices % tiny.VOCAB).tolist()
    output = run(
        SFT,
        settings,
        eval_dataset_name_or_path=tiny.write_jsonl(tmp_path / "dev.jsonl", rows),
        per_device_eval_batch_size=4,
        do_train=False,
    )
    assert (metrics(output, "eval_accuracy"), metrics(output, "eval_exact_match")) == ({0: 0.5}, {0: 2 / 6})


def test_visualdl_and_the_plots(settings, tmp_path, drawn_plots):
    from matplotlib.image import imread
    from visualdl import LogReader

    from trainer import compare

    output = run(SFT, settings, report_to="visualdl")
    (log,) = output.rglob("vdlrecords.*")
    logged = {point.id: point.value for point in LogReader(file_path=str(log)).get_data("scalar", "train/loss")}
    assert logged == pytest.approx(metrics(output, "loss"))

    other = run(SFT, settings, lora_init="standard", output_dir=tmp_path / "standard")
    assert compare.main([str(output), str(other), "--output", str(tmp_path / "both.png")]) == 0
    for path, has_second_run in ((output / "loss.png", False), (tmp_path / "both.png", True)):
        orange = (np.abs(imread(path)[..., :3] - [1, 0.498, 0.055]).max(-1) < 0.01).any()
        assert orange == has_second_run


def test_a_named_checkpoint_starts_a_run_that_then_resumes_itself(settings, tmp_path, capsys):
    settings |= {"save_steps": 2, "max_steps": 6}
    whole = run(SFT, settings)
    branch = settings | {"resume_from_checkpoint": whole / "checkpoint-2", "output_dir": tmp_path / "branch"}
    for _ in range(2):
        output = run(SFT, branch)
        assert worst_error(adapter_factors(output / "adapter"), adapter_factors(whole / "adapter")) < 1e-6
        assert list(metrics(output, "loss")) == [3, 4, 5, 6]
        shutil.rmtree(output / "adapter"), shutil.rmtree(output / "checkpoint-6")
    assert f"Resuming from {output / 'checkpoint-4'}" in capsys.readouterr().out

    before = snapshot(output)
    assert status(SFT, branch, resume_from_checkpoint=whole / "checkpoint-4", save_total_limit=1) == 2
    assert "would replace" in capsys.readouterr().err and snapshot(output) == before


def test_evaluating_takes_the_result_whatever_the_training_settings(settings, capsys):
    output = run(SFT, settings)
    before = snapshot(output)
    run(SFT, settings, do_train=False, overwrite_output_dir=True, per_device_train_batch_size=3)
    assert (
        capsys.readouterr()
        .out.splitlines()[-1]
        .startswith(f"step 4: held-out loss {metrics(output, 'eval_loss')[4]:.4f},")
    )
    assert snapshot(output) == before


def test_a_changed_metric_is_not_compared_with_the_old_best(settings, capsys):
    settings |= {"eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    run(SFT, settings)
    output = run(SFT, settings, max_steps=8, metric_for_best_model="accuracy")
    assert "only later steps" in capsys.readouterr().err
    assert json.loads((output / "adapter" / "loraga.json").read_text())["training"]["step"] > 4


def test_overwriting_with_the_standard_init_leaves_no_other_init(settings, finished):
    assert not (run(SFT, settings, lora_init="standard", overwrite_output_dir=True) / "init").exists()
