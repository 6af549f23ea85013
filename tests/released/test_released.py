"""What the release of format version 1 stored still opens, exports and resumes, and gives its old results."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import loraga
from tests.support import ours, stock, tiny
from tests.support.commands import (
    INIT,
    assert_same_run,
    export,
    finish,
    init_factors,
    manifest,
    run,
    spawn,
    status,
    worst_error,
)

STORED = Path(__file__).with_name("1")
COMMANDS = json.loads((STORED / "commands.json").read_text())
AS_RELEASED = {"evaluation_strategy": "no"}  # That release evaluated only at the start and the end.
TRAINED = [name for name, (module, _) in COMMANDS.items() if module != INIT]
PROBE = [{"input_ids": list(range(20, 36))}]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "released"))


def peft_products(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    return [tensors[name.replace("lora_A", "lora_B")] @ tensors[name] for name in sorted(tensors) if "lora_A" in name]


@pytest.mark.parametrize("name", COMMANDS)
def test_exports_give_the_released_results(name):
    source = Path("runs", name, "adapter" if name in TRAINED else "init")
    merged = export(source, "merged", Path("merged"), "--dtype", "float32")
    expected = np.load(source.with_name("logits.npy"))
    np.testing.assert_allclose(ours.logits(ours.load(merged), PROBE)[:, :16], expected, atol=1e-5)

    folders = export(source, "peft", Path("new-peft")), Path("peft", name)
    for new, old in zip(*map(peft_products, folders), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-7)  # The released factors' two terms cancel only to rounding.
    new, old = (json.loads((folder / "adapter_config.json").read_text()) for folder in folders)
    scale = old["lora_alpha"] / (old["r"] ** 0.5 if old["use_rslora"] else old["r"])
    assert new == old | {"use_rslora": False, "lora_alpha": pytest.approx(scale * old["r"])} | {
        "base_model_name_or_path": str(Path(old["base_model_name_or_path"]).resolve())
    }


@pytest.mark.parametrize("name", COMMANDS)
def test_a_fresh_run_gives_the_released_result(name):
    module, settings = COMMANDS[name]
    output, released = run(module, AS_RELEASED | settings, output_dir="fresh"), Path("runs", name)
    assert worst_error(init_factors(output), init_factors(released)) < 1e-3
    for key in ("settings", "sample"):
        assert manifest(output)[key] == manifest(released)[key]
    assert manifest(output)["base"]["fingerprint"] == manifest(released)["base"]["fingerprint"]
    if name in TRAINED:
        assert_same_run(output, released)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_finished_run_is_recognized(name, capsys):
    run(*COMMANDS[name])
    assert ("already finished" if name in TRAINED else "already holds this init") in capsys.readouterr().out


@pytest.mark.parametrize("name", TRAINED)
def test_a_checkpoint_resumes_to_the_released_result(name, capsys):
    shutil.rmtree(Path("runs", name, "adapter"))
    module, settings = COMMANDS[name]
    assert_same_run(run(module, AS_RELEASED | settings), STORED / "runs" / name)
    printed = capsys.readouterr()
    assert "Resuming from" in printed.out and "changed" not in printed.out + printed.err


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("sft-moe", {"gradient_accumulation_steps": 2}, "global batch size was 8 and is now 4"),
        ("sft-moe", {"zero_padding": True}, "zero_padding was False"),
        ("sft-moe", {"dataset_name_or_path": "data/dev.jsonl"}, "digest of the tokenized training data was"),
        ("ppo", {"critic_target_modules": ["q_proj"]}, "digest of critic_target_modules was"),
        ("ppo", {"init_adapter_path": "other"}, "digest of init_adapter_path was unset"),
    ],
)
def test_a_checkpoint_is_still_checked(name, change, message, capsys):
    shutil.move(Path("runs", name, "adapter"), "other")
    shutil.rmtree(Path("runs", name, "init"))  # Otherwise the init is the first to object to other data.
    assert status(*COMMANDS[name], **change) == 2
    assert message in capsys.readouterr().err


def test_a_scripts_init_checkpoint_and_adapter_open():
    expected, base = np.load("runs/script/results.npz"), Path("models/llama")
    rows = tiny.read_jsonl(Path("data/train.jsonl"))[:1]
    for source in ("adapter", "checkpoint-2"):
        merged = export(Path("runs/script", source), "merged", Path(source), "--base", base, "--dtype", "float32")
        np.testing.assert_allclose(ours.logits(ours.load(merged), rows)[:, :16], expected["logits"], atol=1e-5)
    init = loraga.apply_init(stock.with_lora(stock.load(base), r=2), "runs/script/init")
    assert all(np.array_equal(factor, expected[f"init/{name}"]) for name, factor in init.factors.items())


def test_the_released_script_gives_its_results():
    script = Path(__file__).with_name("script.py")
    code, output = finish(spawn([sys.executable, script, "models/llama", "data/train.jsonl", "new"], cwd=Path.cwd()))
    assert code == 0, output
    assert worst_error(*(dict(np.load(f"{folder}/results.npz")) for folder in ("new", "runs/script"))) < 1e-3
