"""A job on two hosts, and what can befall it."""

import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import hosts as namespaces
from tests.support import tiny
from tests.support.commands import ROOT, SFT, assert_same_run, finish, flags, run

pytestmark = pytest.mark.wide

PEER_TIMEOUT = 4
# After the timeout, a rank has up to 6 s to end and 10 s to tell the others, and Paddle's launcher takes about 5.
ENDS_WITHIN = PEER_TIMEOUT + 25
LORAGA_SFT = Path(sys.executable).with_name("loraga-sft")
# Paddle's launcher starts a script with Python, which makes it a fork. The last launch takes the installed command.
SCRIPT = ROOT / "tests" / "support" / "faulty.py"
NO_FAULT = {"FAULT": ""}
TWO_STAGES = {"pipeline_parallel_degree": 2, "peer_timeout": PEER_TIMEOUT}


@pytest.fixture
def hosts(tmp_path):
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    made = namespaces.Hosts(tmp_path)
    yield made
    made.close()


def test_a_stale_host_is_named_before_anything_is_written(hosts, settings, tmp_path):
    stale = {
        "model_name_or_path": tiny.write_model(tmp_path / "model", seed=1, rope_theta=50.0),
        "dataset_name_or_path": tiny.write_jsonl(tmp_path / "train.jsonl", tiny.token_rows(21, seed=9)),
        "learning_rate": 2e-3,
    }
    launchers = [
        hosts.launch(n, SCRIPT, flags(settings | TWO_STAGES | own), NO_FAULT) for n, own in enumerate(({}, stale))
    ]
    for code, output in [finish(launcher, 120) for launcher in launchers]:
        assert code == 2, output
        assert "learning_rate is 0.001 for rank 0 on 10.77.0.1, but 0.002 for rank 1 on 10.77.0.2" in output
        for what in ("rope_theta in the model's config.json", "the model's weights", "the tokenized training data"):
            assert f"{what} is " in output
    assert not (tmp_path / "out").exists()


def test_a_mistake_on_one_host_is_shown_on_both(hosts, settings):
    keys = ({}, {"dataset_name_or_path": "/no/such.jsonl"})
    launchers = [hosts.launch(n, SCRIPT, flags(settings | TWO_STAGES | own), NO_FAULT) for n, own in enumerate(keys)]
    (code, output), (other_code, other_output) = [finish(launcher, 120) for launcher in launchers]
    assert code == other_code == 2 and "/no/such.jsonl does not exist" in other_output
    assert "rank 1 on 10.77.0.2 has ended the job" in output and "/no/such.jsonl does not exist" in output


def test_the_check_command(hosts, tmp_path):
    keys = {"data_parallel_degree": 2, "output_dir": tmp_path / "out"}
    launchers = [hosts.launch(n, LORAGA_SFT.with_name("loraga-check"), flags(keys), {}) for n in range(2)]
    (code, output), (other_code, _) = [finish(launcher, 240) for launcher in launchers]
    assert code == other_code == 0 and "DP 2 differs from one process in the init" in output, output[-4000:]
    assert not list((tmp_path / "out").iterdir())


def test_a_job_outlives_a_killed_rank_a_cut_link_a_frozen_rank_and_sigterm(hosts, settings, tmp_path):
    """Each fault strikes in the step after a launch's first checkpoint, and the next launch resumes from that."""
    settings |= {"max_steps": 10, "save_steps": 2}
    sign, secret = tmp_path / "struck", tmp_path / "secret"
    secret.write_text("known to both hosts")
    variables = {"FAULT_SIGN": str(sign), "LORAGA_SECRET_FILE": str(secret)}
    faults = [
        (lambda rank: rank.kill(), ["rank 1 on 10.77.0.2 was killed"] * 2),
        (
            lambda rank: hosts.ip(1, "link set cable down"),
            [f"rank {n} on 10.77.0.{n + 1} has given no sign of life for {PEER_TIMEOUT} s" for n in (1, 0)],
        ),
        (lambda rank: rank.suspend(), [f"rank 1 on 10.77.0.2 has been frozen for {PEER_TIMEOUT} s"] * 2),
        (lambda rank: rank.send_signal(signal.SIGTERM), ["Step 9 is saved"] * 2),
    ]
    for number, (strike, causes) in enumerate(faults, 1):
        # In the first launch, a rank also computes for twice the timeout, which is no fault.
        variables["FAULT"] = "3:pause:1" + f" 1:compute{2 * PEER_TIMEOUT}:0" * (number == 1)
        launchers = [hosts.launch(n, SCRIPT, flags(settings | TWO_STAGES), variables) for n in range(2)]
        deadline = time.monotonic() + 180
        while not sign.exists() and all(x.poll() is None for x in launchers) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert sign.exists(), [finish(launcher, 30)[1][-3000:] for launcher in launchers]
        strike(psutil.Process(int(sign.read_text())))
        sign.unlink()
        deadline = time.monotonic() + ENDS_WITHIN
        results = [finish(launcher, deadline - time.monotonic()) for launcher in launchers]
        for (code, output), cause in zip(results, causes, strict=True):
            assert code != 0 and cause in output, output[-4000:]
        assert (tmp_path / "out" / f"checkpoint-{2 * number}").exists()
        hosts.ip(1, "link set cable up")

    launchers = [hosts.launch(n, LORAGA_SFT, flags(settings | TWO_STAGES), {}) for n in range(2)]
    (code, output), (other_code, _) = [finish(launcher, 180) for launcher in launchers]
    assert code == other_code == 0 and "checkpoint-9" in output, output[-4000:]
    assert_same_run(tmp_path / "out", run(SFT, settings, output_dir=tmp_path / "whole"))
