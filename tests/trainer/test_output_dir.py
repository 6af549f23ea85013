"""Nothing in `output_dir` is lost: neither the user's files, nor results whose replacement isn't complete."""

import json
import time

import pytest

from tests.support import tiny
from tests.support.commands import GRPO, SFT, adapter_factors, assert_same_run, metrics, run, status, worst_error
from tests.support.mishaps import interrupted_at, nan_once

OVERWRITE = {"overwrite_output_dir": True, "save_steps": 1}
MINE = b'{"step": 1, "loss": 2.5}\n'


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def names(folder):
    return " ".join(sorted(path.name for path in folder.iterdir() if path.name != ".lock"))


@pytest.fixture
def text(settings, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": f"{n} + 1 =", "tgt": f"{n + 1}"} for n in range(20)])
    return settings | {"dataset_name_or_path": data, "eval_split": 4, "do_predict": True, "max_new_tokens": 2}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((SFT, name) for name in ("held_out.jsonl", "metrics.jsonl", "loss.png", "predictions.jsonl")),
        (GRPO, "reward.png"),
    ],
)
def test_a_users_file_is_not_replaced(text, tmp_path, capsys, module, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_bytes(MINE)
    assert status(module, text | (tiny.ROLLOUTS if module == GRPO else {})) == 2
    assert f"would replace {name}" in capsys.readouterr().err
    assert contents(tmp_path / "out") == {tmp_path / "out" / name: MINE}


def test_files_that_appear_beside_a_run_are_set_aside(text, tmp_path):
    with interrupted_at(3):
        assert status(SFT, text) == 130
    output = tmp_path / "out"
    log = (output / "metrics.jsonl").read_bytes()
    for name in ("held_out.jsonl", "loss.png", "predictions.jsonl"):
        (output / name).write_bytes(MINE)
    run(SFT, text)  # There is no checkpoint, so it starts again.
    earlier = {path.name: path.read_bytes() for path in output.glob("*.earlier-*")}
    mine = dict.fromkeys(["held_out.earlier-1.jsonl", "loss.earlier-1.png", "predictions.earlier-1.jsonl"], MINE)
    assert earlier == mine | {"metrics.earlier-1.jsonl": log}


def test_overwriting_keeps_every_old_result_until_the_new_ones_are_complete(text, tmp_path):
    output = run(SFT, text, save_steps=1)
    before, changed = contents(output), text | OVERWRITE | {"lora_rank": 2, "max_steps": 3, "eval_split": 5}
    with nan_once(2):
        assert status(SFT, changed) == 1
    assert before.items() <= contents(output).items()

    failed = contents(output / "replacement-1")
    changed["learning_rate"] = 2e-3  # This is another run, so the failed one's checkpoint stays too.
    with interrupted_at(3):
        assert status(SFT, changed) == 130
    assert (before | failed).items() <= contents(output).items()

    fresh = run(SFT, changed, output_dir=tmp_path / "fresh")
    assert_same_run(run(SFT, changed), fresh, 1e-6)
    assert names(output) == names(fresh)
    for name in (
        "held_out.jsonl",
        "predictions.jsonl",
        "init/init.safetensors",
        "checkpoint-1/optimizer_state.safetensors",
    ):
        assert (output / name).read_bytes() == (fresh / name).read_bytes()


@pytest.mark.parametrize("has_results", [False, True])
def test_an_overwriting_run_resumes_after_a_crash(settings, tmp_path, capsys, has_results):
    if has_results:
        run(SFT, settings, lora_rank=2, learning_rate="auto")
    with interrupted_at(3):
        assert status(SFT, settings | OVERWRITE) == 130
    output = run(SFT, settings | OVERWRITE)
    assert (
        f"Resuming from {output / ('replacement-1' if has_results else '') / 'checkpoint-2'}" in capsys.readouterr().out
    )
    whole = run(SFT, settings, save_steps=1, output_dir=tmp_path / "whole")
    assert_same_run(output, whole, 1e-6)
    assert names(output) == names(whole)


def test_an_abandoned_overwrite_leaves_the_earlier_run_as_it_was(settings, capsys):
    output = run(SFT, settings, learning_rate="auto", save_steps=1)
    with interrupted_at(3):
        assert status(SFT, settings | OVERWRITE) == 130
    before = contents(output)
    assert status(SFT, settings, save_steps=1) == 2 and contents(output) == before
    run(SFT, settings, learning_rate="auto", max_steps=5)
    assert f"Resuming from {output / 'checkpoint-4'}" in capsys.readouterr().out


def test_overwriting_after_an_edit_of_the_reward_starts_afresh(settings, tmp_path, capsys):
    reward = tmp_path / "reward.py"
    settings |= tiny.ROLLOUTS | {"reward": f"{reward}:score", "overwrite_output_dir": True, "lora_init": "standard"}
    for sign in ("", "-"):
        reward.write_text(f"def score(prompt, completion, answer):\n    return {sign}len(completion)\n")
        with interrupted_at(3):
            assert status(GRPO, settings) == 130
    assert "Resuming" not in capsys.readouterr().out
    assert len(list((tmp_path / "out").rglob("checkpoint-2"))) == 2


def test_overwriting_reuses_a_matching_init_and_spares_a_folder_of_the_same_name(settings, capsys):
    output = run(SFT, settings, report_to="visualdl")
    time.sleep(1)  # VisualDL names its log after the second in which it starts.
    (output / "replacement-1").mkdir()
    (output / "replacement-1" / "notes.txt").write_text("mine")
    kept = contents(output / "init") | contents(output / "replacement-1") | contents(output / "runs")
    run(SFT, settings | OVERWRITE, max_steps=2, report_to="visualdl")
    assert "Reusing the init" in capsys.readouterr().out and kept.items() <= contents(output).items()
    assert names(output) == "adapter checkpoint-1 checkpoint-2 init loss.png metrics.jsonl replacement-1 runs"


def test_overwriting_from_an_own_checkpoint_keeps_what_came_before_it(settings):
    output = run(SFT, settings, save_steps=1)
    losses, early = metrics(output, "loss"), contents(output / "checkpoint-2") | contents(output / "init")
    run(SFT, settings | OVERWRITE, resume_from_checkpoint=output / "checkpoint-2", max_steps=3)
    assert names(output) == "adapter checkpoint-1 checkpoint-2 checkpoint-3 init loss.png metrics.jsonl"
    assert early.items() <= contents(output).items()
    assert metrics(output, "loss") == pytest.approx({step: losses[step] for step in (1, 2, 3)})


def test_an_extended_run_remembers_that_its_first_end_was_the_best(settings, data):
    settings |= {"eval_steps": 2, "save_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
    settings |= {"eval_dataset_name_or_path": data / "train.jsonl", "lr_scheduler_type": "constant"}
    first = adapter_factors(run(SFT, settings, max_steps=3) / "adapter")
    output = run(SFT, settings, max_steps=4, learning_rate=0.3)
    losses = metrics(output, "eval_loss")
    assert losses[3] < min(losses[2], losses[4])
    assert json.loads((output / "adapter" / "loraga.json").read_text())["training"]["step"] == 3
    assert worst_error(adapter_factors(output / "adapter"), first) == 0
