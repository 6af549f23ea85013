"""What long jobs meet in their folders: damaged files, a changed model, a second run, and slow shared storage."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from loraga.job import run as job_run
from loraga.parallel.layout import Layout
from loraga.tensor_file import BFLOAT16, TensorFiles, write_tensors
from tests.support import tiny
from tests.support.commands import INIT, SFT, export_status, run, status


def flip_a_bit(path):
    """The lowest of the last float32, so that the values stay as plausible as they were."""
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)


def test_a_flipped_bit_is_named_wherever_it_is(settings, tmp_path, capsys):
    settings |= {"lora_init": "whitened", "learning_rate": 1e-3, "max_steps": 1}
    output = run(SFT, settings)
    paths = sorted(output.glob("*/*.safetensors"))
    assert len(paths) == 6
    for path in paths:
        flip_a_bit(path)
        assert status(SFT, settings, max_steps=2) == 2
        message, links = capsys.readouterr().err, [other for other in paths if other.samefile(path)]
        assert any(f"{link} is damaged" in message for link in links) and "checksum" in message
        if path.name.startswith("peft_model"):
            assert export_status(path.parent, "peft", tmp_path / "peft") == 2
        flip_a_bit(path)
    run(SFT, settings, max_steps=2)


def test_a_flipped_bit_in_the_converted_model(settings, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LORAGA_CACHE", str(tmp_path / "cache"))
    from loraga.prepare import main

    assert main(["--model_name_or_path", settings["model_name_or_path"]]) == 0
    (path,) = (tmp_path / "cache").rglob("*.safetensors")
    assert str(path.parent) in capsys.readouterr().out
    flip_a_bit(path)
    assert status(INIT, settings) == 2 and f"{path} is damaged" in capsys.readouterr().err
    shutil.rmtree(path.parent)
    run(INIT, settings)


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_transposed_matrix_is_stored_in_row_order(tmp_path, dtype):
    matrix = np.random.default_rng(0).standard_normal((1300, 530)).astype(dtype).T[:, 1::2]
    write_tensors(tmp_path / "m.safetensors", {"m": matrix})
    assert load_file(tmp_path / "m.safetensors")["m"].tobytes() == matrix.tobytes()
    assert (TensorFiles(tmp_path / "m.safetensors").verified()["m"] == matrix).all()


def test_a_run_goes_on_only_with_a_config_json_of_the_same_function(settings, tmp_path, capsys):
    model = tiny.write_model(tmp_path / "model")
    settings |= {"model_name_or_path": model, "max_steps": 1}
    output, config = run(SFT, settings), json.loads((model / "config.json").read_text())

    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 50.0}))
    message = "rope_theta in the model's config.json was 1000.0 and is now 50.0"
    assert status(INIT, settings) == 2 and message in capsys.readouterr().err
    shutil.rmtree(output / "init")
    assert status(SFT, settings, max_steps=2) == 2 and message in capsys.readouterr().err

    (model / "config.json").write_text(json.dumps(config | {"transformers_version": "9.0", "use_cache": False}))
    assert (run(SFT, settings, max_steps=2) / "checkpoint-2").exists()


@pytest.mark.parametrize(("rate", "code", "said"), [(5e-3, 2, "result of another run"), (1e-3, 0, "already finished")])
def test_a_run_that_ends_while_another_starts_keeps_its_result(
    settings, tmp_path, monkeypatch, capsys, rate, code, said
):
    settings |= {"lora_init": "standard", "max_steps": 1, "save_strategy": "no"}
    first, output, claimed = run(SFT, settings, output_dir=tmp_path / "first"), tmp_path / "out", job_run._claimed

    def claimed_after_the_first(folder):
        shutil.copytree(first, output, dirs_exist_ok=True)
        return claimed(folder)

    monkeypatch.setattr(job_run, "_claimed", claimed_after_the_first)
    assert status(SFT, settings, learning_rate=rate) == code and said in "".join(capsys.readouterr())
    for path in (first / "metrics.jsonl", *first.glob("adapter/*")):
        assert (output / path.relative_to(first)).read_bytes() == path.read_bytes()
    assert not list(output.glob("*earlier*"))


def test_what_a_killed_save_left_is_cleared(settings):
    output = Path(settings["output_dir"])
    left, users = [".checkpoint-7.partial", ".checkpoint-7.parts", ".checkpoint-3.removed"], [".merged.partial", ".git"]
    for name in left + users:
        (output / name).mkdir(parents=True)
        (output / name / "file").touch()
    run(SFT, settings, lora_init="standard", max_steps=1)
    assert {path.name for path in output.glob(".*")} - {".lock"} == set(users)


def test_on_several_hosts_a_file_may_take_a_while_to_show(tmp_path, monkeypatch):
    layout, path = Layout(1, 2), tmp_path / "late"
    assert not layout.sees(path)
    monkeypatch.setenv("PADDLE_NNODES", "2")
    threading.Timer(0.5, path.touch).start()
    assert layout.sees(path)
