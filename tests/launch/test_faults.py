"""Crashes, kills, slow ranks and full disks, and what a running job exposes."""

import resource
import secrets
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from tests.accelerator import simulator
from tests.support.commands import ROOT, SFT, assert_same_run, finish, flags, launch, run, spawn, status

TWO_STAGES = {"pipeline_parallel_degree": 2}
NEEDS_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="the simulated device is built with g++")
pytestmark = pytest.mark.settings(max_steps=6, save_steps=2)


@pytest.fixture
def faulty(settings, tmp_path):
    """Starts a run with a fault, and returns once the fault has struck."""

    def start(fault, variables=None, /, **keys):
        sign = tmp_path / "struck"
        command = [sys.executable, "-m", "tests.support.faulty", *flags(settings | keys)]
        process = spawn(command, env={"FAULT": fault, "FAULT_SIGN": str(sign)} | (variables or {}))
        deadline = time.monotonic() + 120
        while not sign.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        assert sign.exists(), finish(process, 1)[1]
        return process

    return start


def survivors(settings):
    everyone = psutil.process_iter(["cmdline"])
    return [process for process in everyone if settings["output_dir"] in (process.info["cmdline"] or [])]


@pytest.mark.parametrize(
    ("place", "left"),
    [
        ("estimate", []),
        ("init-save", []),
        ("step", ["checkpoint-2", "init", "metrics.jsonl"]),
        ("checkpoint-save", ["checkpoint-2", "init", "metrics.jsonl"]),
    ],
)
@pytest.mark.wide
def test_a_killed_run_finishes_with_the_uninterrupted_result(faulty, settings, tmp_path, place, left):
    assert finish(faulty(f"{place}:kill:0"))[0] == -signal.SIGKILL
    assert sorted(path.name for path in (tmp_path / "out").glob("[a-z]*")) == left
    assert_same_run(run(SFT, settings), run(SFT, settings, output_dir=tmp_path / "whole"), 1e-6)
    assert not list((tmp_path / "out").glob(".*.partial"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("estimate:raise:1", "a planted fault"),
        ("step:kill:1", "rank 1 was killed"),
        ("step:kill:0", "rank 0 was killed"),
    ],
)
@pytest.mark.wide
def test_one_failing_rank_ends_all_and_shows_its_cause(faulty, settings, fault, cause):
    code, output = finish(faulty(fault, **TWO_STAGES), 60)
    assert code == 1 and cause in output and not survivors(settings)


@pytest.mark.parametrize(("sent", "expected"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.wide
def test_no_rank_outlives_the_command(faulty, settings, sent, expected):
    process = faulty("estimate:600:1", **TWO_STAGES)
    assert len(survivors(settings)) == 3  # the command and two ranks
    process.send_signal(sent)
    code, output = finish(process, 60)
    assert code == expected and "Traceback" not in output
    deadline = time.monotonic() + (30 if sent == signal.SIGKILL else 0)
    while survivors(settings) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not survivors(settings)


@pytest.mark.wide
def test_sigterm_finishes_the_step_and_saves_it(faulty, settings, tmp_path):
    """First the command alone gets it in one process, and then every process of two stages, as under Slurm."""
    for step, layout in ((1, {}), (5, TWO_STAGES)):
        process = faulty(f"{1 if step == 1 else 4}:pause:0", **layout)
        for member in (process, *process.children(recursive=True)):
            member.terminate()
        (tmp_path / "struck").unlink()
        code, output = finish(process, 60)
        assert code == 143 and f"Step {step} is saved" in output, output
        assert (tmp_path / "out" / f"checkpoint-{step}").exists() and not survivors(settings)
    assert not (tmp_path / "out" / "adapter").exists()
    assert_same_run(run(SFT, settings), run(SFT, settings, output_dir=tmp_path / "whole"))


@pytest.mark.wide
def test_a_frozen_rank_ends_a_run_on_one_host(faulty, settings, tmp_path):
    process = faulty("1:pause:1", **TWO_STAGES, peer_timeout=2)
    psutil.Process(int((tmp_path / "struck").read_text())).suspend()
    code, output = finish(process, 60)
    assert code == 1 and "rank 1 has been frozen for 2 s" in output and not survivors(settings)


@pytest.mark.parametrize(
    ("layout", "processes"),
    [
        (TWO_STAGES, 2),
        pytest.param(TWO_STAGES | {"tensor_parallel_degree": 2}, 4, marks=pytest.mark.wide),
        pytest.param({"data_parallel_degree": 2, "device": "sim"}, 2, marks=[pytest.mark.wide, NEEDS_COMPILER]),
    ],
    ids=["two ranks", "four ranks", "an accelerator"],
)
def test_a_command_listens_on_loopback_alone_and_writes_no_token(faulty, tmp_path, layout, processes):
    """The job is looked at during its first step, when all its groups exist and so do its temporary files."""
    token, temporary = f"hf_{secrets.token_hex()}", tmp_path / "temporary"
    temporary.mkdir()
    variables = {"HF_TOKEN": token, "TMPDIR": str(temporary)}
    if "device" in layout:
        variables |= simulator.environment(tmp_path)
    process = faulty("1:pause:0", variables, **layout, max_steps=1)
    members = [process, *process.children(recursive=True)]
    sockets = [found for member in members for found in member.net_connections("inet")]
    listening = {found.laddr.ip for found in sockets if found.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}
    environments = [member.environ() for member in members]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    with_token = [path.name for path in files if token.encode() in _content(path)]
    (tmp_path / "struck").unlink()
    code, output = finish(process)

    assert code == 0, output
    assert (listening, with_token) == ({"127.0.0.1"}, [])
    assert [own["HF_TOKEN"] for own in environments if "PADDLE_TRAINER_ID" in own] == [token] * processes
    assert any(path.is_relative_to(temporary) for path in files) and not list(temporary.glob("loraga-*"))


def _content(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:  # The other ranks are still at work.
        return b""


@pytest.mark.wide
def test_a_rank_may_be_slower_than_gloos_timeout(faulty, settings, tmp_path):
    """While rank 3 sleeps for 35 s, one rank waits for it in the pipeline and two in collectives."""
    process = faulty("estimate:35:3", **TWO_STAGES, data_parallel_degree=2, per_device_train_batch_size=2)
    assert status(SFT, settings) == 2  # output_dir is taken meanwhile
    expected = run(SFT, settings, output_dir=tmp_path / "one")
    code, output = finish(process)
    assert code == 0, output
    assert_same_run(tmp_path / "out", expected)


@pytest.mark.wide
def test_a_rank_survives_a_peer_that_ends_during_its_own_exit(tmp_path):
    code, output = launch(3, ROOT / "tests" / "support" / "lingering.py", logs=tmp_path)
    assert code == 0, output[-4000:]


@pytest.mark.wide
def test_a_full_disk_names_the_file(settings, tmp_path):
    """A file size limit fails a write as a full disk does. The init fits under it, and a checkpoint doesn't."""
    run(SFT, settings, output_dir=tmp_path / "whole")  # fills the model cache
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (120_000, 120_000))
    process = spawn([sys.executable, "-m", SFT, *flags(settings)], prepare=limit, stderr=subprocess.PIPE)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert "could not write" in errors and "peft_model-00001-of-00001.safetensors" in errors
    assert not list((tmp_path / "out").glob("*checkpoint*"))
    assert_same_run(run(SFT, settings), tmp_path / "whole", 1e-6)


@pytest.mark.wide
def test_a_run_that_launches_itself_is_quiet(settings, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # which Paddle has a warning for
    monkeypatch.delenv("GLOG_minloglevel", raising=False)  # An earlier run in this process has set it.
    command = [sys.executable, "-m", SFT, *flags(settings | TWO_STAGES | {"device": "cpu", "eval_drift": True})]
    code, output = finish(spawn(command, fresh=True))
    assert code == 0 and "PP 2" in output and "held-out loss" in output
    assert len(output.splitlines()) <= 16 and "warn" not in output.lower(), output
