"""Runs the commands: in this process, as a child process, or on real ranks."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from tests.support import forks
from tests.support.tiny import read_jsonl

ROOT = Path(__file__).parents[2]
INIT, SFT, GRPO, PPO = "loraga.init", "trainer.sft", "trainer.grpo", "trainer.ppo"
DPO, DISTILL = "trainer.dpo.command", "trainer.distill"
TIMEOUT = 600


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", _typed(value))]


def _typed(value):
    return str(value) if isinstance(value, str | Path) else json.dumps(value)


def status(module, settings, **overrides):
    return import_module(module).main(flags(settings | overrides))


def run(module, settings, **overrides):
    """Run in this process, and return the output folder."""
    assert status(module, settings, **overrides) == 0
    return Path((settings | overrides)["output_dir"])


def spawn(command, *, cwd=ROOT, env=None, fresh=False, prepare=forks.end_with_parent, **streams):
    """Start a process, whose output is piped. It calls `prepare` before it runs the command.

    A Python is a fork with Paddle already imported, and so are the ranks that it starts: see `forks`. It is a new
    interpreter if `fresh` is set, if it is given an option such as `-X importtime`, or if `env` has a variable that
    is read at start-up, such as PYTHONPATH.
    """
    is_fresh = fresh or any(map(forks.is_read_at_start, env or {}))
    with contextlib.nullcontext() if is_fresh else forks.forking():
        return _popen(command, env or {}, cwd=cwd, preexec_fn=prepare, **streams)


def _popen(command, variables, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    return psutil.Popen(list(map(str, command)), env=environment, **pipes | options)


def finish(process, timeout=TIMEOUT):
    """The exit status and the output. After `timeout`, the whole process tree is killed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        _kill_tree(process)
        raise AssertionError(f"timed out:\n{process.communicate()[0][-4000:]}") from None
    return process.returncode, output


def _kill_tree(process):
    members = [process]
    with contextlib.suppress(psutil.Error):
        members += process.children(recursive=True)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()


def child(module, settings, **overrides):
    return spawn([sys.executable, "-m", module, *flags(settings | overrides)])


def launch_with_paddle(processes, script, *arguments, logs, env=None):
    """Run `script` under Paddle's own launcher."""
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", processes]
    return finish(spawn([*command, "--host", "127.0.0.1", "--log_dir", logs, script, *arguments], env=env))


def launch(processes, script, *arguments, logs, env=None, device="cpu"):
    """Run `script` on ranks, as Paddle's launcher would. Returns the status and the output of rank 0, or of a failure.

    Ranks that are neighbours in a layout of twos come from different fork servers, so their sets differ in order.
    """
    Path(logs).mkdir(parents=True, exist_ok=True)
    outputs = [Path(logs, f"workerlog.{number}") for number in range(processes)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for number, variables in enumerate(rank_variables(processes, device)):
            with outputs[number].open("w") as log, forks.forking(server_number=number.bit_count() % 2):
                command = [sys.executable, "-u", script, *arguments]
                rank = _popen(command, variables | (env or {}), cwd=ROOT, preexec_fn=forks.end_with_parent, stdout=log)
            stack.callback(rank.wait)
            stack.callback(_kill_tree, rank)
            ranks.append(rank)
        deadline = time.monotonic() + TIMEOUT
        while True:
            codes = [rank.poll() for rank in ranks]
            if any(codes) or None not in codes:
                break
            assert time.monotonic() < deadline, f"timed out:\n{outputs[0].read_text()[-4000:]}"
            time.sleep(0.05)
    shown = next((number for number, code in enumerate(codes) if code), 0)
    return codes[shown], outputs[shown].read_text(errors="replace")


def rank_variables(processes, device="cpu"):
    """For each rank, what Paddle's launcher adds to its environment."""
    master, *endpoints = (f"127.0.0.1:{port}" for port in _free_ports(1 + processes))
    for number, endpoint in enumerate(endpoints):
        variables = {"PADDLE_MASTER": master, "PADDLE_NNODES": "1", "PADDLE_CURRENT_ENDPOINT": endpoint}
        variables["PADDLE_TRAINER_ENDPOINTS"] = ",".join(endpoints)
        for name in ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"):
            variables[name] = str(processes)
        for name in ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"):
            variables[name] = str(number)
        if device == "cpu":
            variables["PADDLE_DISTRI_BACKEND"] = "gloo"
        else:
            variables |= {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": device}
            variables[f"FLAGS_selected_{device}s"] = str(number)
        yield variables


def _free_ports(count):
    """Ports of this worker's own range, which nothing else takes before a rank binds them."""
    first, last = map(int, os.environ["PORT_RANGE"].split(":"))
    free = []
    for port in random.SystemRandom().sample(range(first, last), last - first):
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            free.append(port)
        if len(free) == count:
            return free
    raise AssertionError(f"fewer than {count} ports from {first} to {last} are free")


def on_ranks(processes, jobs, folder):
    """Run several (module, settings) of one layout in one launch, since starting ranks is the slow part."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps([[module, flags(settings)] for module, settings in jobs]))
    code, output = launch(processes, Path(__file__).with_name("rank_jobs.py"), folder / "jobs.json", logs=folder)
    assert code == 0, output[-6000:]
    return output


def init_factors(output):
    return load_file(Path(output) / "init" / "init.safetensors")


def adapter_factors(folder):
    return load_file(Path(folder) / "peft_model-00001-of-00001.safetensors")


def manifest(output):
    return json.loads((Path(output) / "init" / "manifest.json").read_text())


def training(output):
    return json.loads((Path(output) / "adapter" / "loraga.json").read_text())["training"]


def metrics(output, key):
    return {line["step"]: line[key] for line in read_jsonl(Path(output) / "metrics.jsonl") if key in line}


def worst_error(tensors, expected):
    """The largest relative error of any one tensor."""
    assert {name: t.shape for name, t in tensors.items()} == {name: t.shape for name, t in expected.items()}
    return max(np.linalg.norm(tensors[name] - t) / (np.linalg.norm(t) or 1) for name, t in expected.items())


def assert_same_run(output, expected, tolerance=1e-3):
    """Float32 sums in another order differ by about 1e-6, and singular vectors amplify that up to 100-fold."""
    keys = ["loss", "grad_norm", "learning_rate"]
    if metrics(expected, "margin"):
        keys += [
            "accuracy",
            "chosen_log_prob",
            "rejected_log_prob",
            "eval_loss",
            "eval_accuracy",
            "eval_chosen_log_prob",
        ]
    else:
        keys += ["eval_kl"] if metrics(expected, "eval_kl") else ["eval_loss", "eval_accuracy", "eval_exact_match"]
    of_rollouts = [key for key in ("reward", "completion_length", "kl", "value_loss") if metrics(expected, key)]
    for key in keys + of_rollouts:
        found, wanted = metrics(output, key), metrics(expected, key)
        assert wanted and list(found) == list(wanted), key
        near_zero = 1e-6 if of_rollouts else 0  # a first loss is the advantages' mean
        np.testing.assert_allclose(list(found.values()), list(wanted.values()), tolerance, near_zero, err_msg=key)
    if drift := metrics(expected, "eval_drift"):
        assert metrics(output, "eval_drift") == pytest.approx(drift, rel=10 * tolerance, abs=1e-6)
    assert (
        worst_error(adapter_factors(Path(output) / "adapter"), adapter_factors(Path(expected) / "adapter")) < tolerance
    )


def export_status(adapter, kind, output, *more):
    from loraga.export.command import main

    return main(list(map(str, ["--adapter", adapter, "--format", kind, "--output", output, *more])))


def export(adapter, kind, output, *more):
    assert export_status(adapter, kind, output, *more) == 0
    return output
