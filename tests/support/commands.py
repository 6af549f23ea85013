"""Runs the commands: in this process, as a child process, or on real ranks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from tests.support.tiny import read_jsonl

ROOT = Path(__file__).parents[2]
INIT, SFT, GRPO, PPO = "loraga.init", "trainer.sft", "trainer.grpo", "trainer.ppo"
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


def spawn(command, *, cwd=ROOT, env=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A suite that was started in the background ignores Ctrl-C, and its children would inherit that.
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return psutil.Popen(list(map(str, command)), cwd=cwd, env=environment, preexec_fn=heed_ctrl_c, **pipes)


def finish(process, timeout=TIMEOUT):
    """The exit status and the output. After `timeout`, the whole process tree is killed."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
        raise AssertionError(f"timed out:\n{process.communicate()[0][-4000:]}") from None
    return process.returncode, output


def child(module, settings, **overrides):
    return spawn([sys.executable, "-m", module, *flags(settings | overrides)])


def launch(processes, script, *arguments, logs):
    """Run `script` under Paddle's launcher."""
    command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", processes]
    return finish(spawn([*command, "--host", "127.0.0.1", "--log_dir", logs, script, *arguments]))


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


def metrics(output, key):
    return {line["step"]: line[key] for line in read_jsonl(Path(output) / "metrics.jsonl") if key in line}


def worst_error(tensors, expected):
    """The largest relative error of any one tensor."""
    assert {name: t.shape for name, t in tensors.items()} == {name: t.shape for name, t in expected.items()}
    return max(np.linalg.norm(tensors[name] - t) / (np.linalg.norm(t) or 1) for name, t in expected.items())


def assert_same_run(output, expected, tolerance=1e-3):
    """Float32 sums in another order differ by about 1e-6, and singular vectors amplify that up to 100-fold."""
    keys = ["loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy", "eval_exact_match"]
    of_rollouts = [key for key in ("reward", "completion_length", "kl", "value_loss") if metrics(expected, key)]
    for key in keys + of_rollouts:
        found, wanted = metrics(output, key), metrics(expected, key)
        assert wanted and list(found) == list(wanted), key
        near_zero = 1e-6 if of_rollouts else 0  # a first loss is the advantages' mean
        np.testing.assert_allclose(list(found.values()), list(wanted.values()), tolerance, near_zero, err_msg=key)
    assert (
        worst_error(adapter_factors(Path(output) / "adapter"), adapter_factors(Path(expected) / "adapter")) < tolerance
    )


def export_status(adapter, kind, output, *more):
    from loraga.export.command import main

    return main(list(map(str, ["--adapter", adapter, "--format", kind, "--output", output, *more])))


def export(adapter, kind, output, *more):
    assert export_status(adapter, kind, output, *more) == 0
    return output
