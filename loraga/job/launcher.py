"""Starts Paddle's launcher on this host and supervises its ranks.

Left alone, the launcher shows rank 0's output seconds late, buries an error in its own log, and leaves
ranks behind when it is killed. So the ranks report to the supervisor through a temporary folder.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from loraga import console
from loraga.job.degrees import launched_processes
from loraga.job.liveness import is_alive, is_frozen
from loraga.job.preemption import DeferredSigterm
from loraga.secret import SECRET_VARIABLE

_RELAY, _SUPERVISOR = "LORAGA_RELAY", "LORAGA_SUPERVISOR"
_STREAMS = {"stdout": 1, "stderr": 2}
_TICK = 0.1  # seconds

TERMINATED = 128 + signal.SIGTERM  # the exit status

Outcome = tuple[int, str]  # an exit status, and the message for a failure


def launch(module: str, argv: Sequence[str], processes: int, device: str, peer_timeout: float) -> Outcome:
    """Run `module`'s `main` on `processes` ranks. No rank outlives this call."""
    with tempfile.TemporaryDirectory(prefix="loraga-", ignore_cleanup_errors=True) as folder:
        relay = Path(folder)
        root = str(Path(__file__).parents[2])
        (relay / "rank.py").write_text(
            f"import sys\nif {root!r} not in sys.path:\n    sys.path.insert(0, {root!r})\n"
            f"from {module} import main\nsys.exit(main())\n"
        )
        (relay / "secret").write_text(secrets.token_hex())
        environment = os.environ | {_RELAY: folder, _SUPERVISOR: str(os.getpid()), SECRET_VARIABLE: f"{folder}/secret"}
        if device == "cpu":
            # The launcher needs a device's number for each rank, and reads an empty list as one. No rank uses them.
            environment |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(processes))), "CUSTOM_DEVICE_ROOT": ""}
        if sys.stderr.isatty():
            environment[console.TERMINAL_VARIABLE] = str(shutil.get_terminal_size().columns)
        command = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", str(processes)]
        command += ["--host", "127.0.0.1", "--log_dir", folder, "--enable_gpu_log", "false"]
        command += [str(relay / "rank.py"), *argv, "--device", device]
        with (relay / "launcher").open("wb") as log:
            launcher = psutil.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # Given SIGTERM, the launcher would kill the ranks after 30 seconds, perhaps before they have saved.
                preexec_fn=partial(signal.pthread_sigmask, signal.SIG_BLOCK, {signal.SIGTERM}),
            )
        return _supervise(launcher, relay, processes, peer_timeout)


def _supervise(launcher: psutil.Popen, relay: Path, processes: int, peer_timeout: float) -> Outcome:
    job_processes: set[psutil.Process] = {launcher}
    ranks: dict[int, psutil.Process] = {}
    frozen: dict[int, float] = {}  # This says for how many seconds each rank has been frozen.
    sigterm, is_passed_on = DeferredSigterm(), False
    shown, turns = dict.fromkeys(_STREAMS, 0), itertools.count()

    def show_output() -> None:
        for name in _STREAMS:
            with contextlib.suppress(FileNotFoundError), (relay / name).open("rb") as file:
                file.seek(shown[name])
                shown[name] += os.write(_STREAMS[name], file.read())

    try:
        sigterm.begin()
        while True:
            if next(turns) % 10 == 0:  # Listing the children reads every process of the host, so it is done rarely.
                with contextlib.suppress(psutil.Error):
                    job_processes.update(launcher.children(recursive=True))
            if len(ranks) < processes:
                ranks |= _started_ranks(relay)
            if sigterm.has_arrived and not is_passed_on:
                if len(ranks) < processes:
                    return TERMINATED, "terminated"
                is_passed_on = True
                for rank in ranks.values():
                    with contextlib.suppress(psutil.Error):
                        rank.terminate()
            ended = launcher.poll() is not None
            reports = sorted(relay.glob("outcome.*"), key=lambda path: path.stat().st_mtime_ns)
            outcomes = [json.loads(path.read_text()) for path in reports]
            show_output()
            for status, message in outcomes:
                if status:
                    return status, message
            if len(outcomes) == processes:
                return 0, ""
            if ended:
                return (
                    (TERMINATED, "terminated") if is_passed_on else (1, _unreported_death(relay, launcher.returncode))
                )
            frozen = {number: frozen.get(number, 0) + _TICK for number, rank in ranks.items() if is_frozen(rank)}
            if overdue := [number for number, seconds in frozen.items() if seconds > peer_timeout]:
                return 1, f"rank {overdue[0]} has been frozen for {peer_timeout:g} s, which is peer_timeout"
            time.sleep(_TICK)
    finally:
        with contextlib.suppress(psutil.Error):
            launcher.suspend()  # It must not start another rank meanwhile.
            job_processes.update(launcher.children(recursive=True))
        for process in job_processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 10
        while any(map(is_alive, job_processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
        launcher.wait()
        sigterm.has_arrived = False  # The outcome already reports the signal, so it is not raised again.
        sigterm.end()


def _started_ranks(relay: Path) -> dict[int, psutil.Process]:
    ranks = {}
    for _, process_rank, pid in (path.name.split(".") for path in relay.glob("started.*")):
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks[int(process_rank)] = psutil.Process(int(pid))
    return ranks


def _unreported_death(relay: Path, launcher_status: int) -> str:
    log = (relay / "launcher").read_text(errors="replace")
    failed = re.search(r"Container rank (\d+) status failed .*? code (-?\d+) log", log, re.DOTALL)
    if not failed:
        return f"Paddle's launcher ended with status {launcher_status}:\n{log[-2000:]}"
    process_rank, status = int(failed[1]), int(failed[2])
    if status == -signal.SIGKILL:
        return f"rank {process_rank} was killed (SIGKILL). If nobody killed it, the host ran out of memory."
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return f"rank {process_rank} {cause}\n{(relay / f'workerlog.{process_rank}').read_text(errors='replace')[-2000:]}"


def is_supervised() -> bool:
    return _RELAY in os.environ


def starter_of_ranks() -> int:
    """The id of the process that started this host's ranks, or is about to."""
    return os.getpid() if launched_processes() is None else int(os.environ.get(_SUPERVISOR, os.getppid()))


def become_rank() -> None:
    """End this process when its launcher or supervisor does, and send rank 0's output to the supervisor."""
    try:
        ancestors = [psutil.Process(int(pid)) for pid in (os.getppid(), os.environ.get(_SUPERVISOR)) if pid]
    except psutil.NoSuchProcess:
        os._exit(1)

    def watch() -> None:
        while all(map(is_alive, ancestors)):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if is_supervised():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        Path(os.environ[_RELAY], f"started.{console.process_rank()}.{os.getpid()}").touch()
    if is_supervised() and console.process_rank() == 0:
        for name, descriptor in _STREAMS.items():
            os.dup2(os.open(Path(os.environ[_RELAY], name), os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)


def report_to_supervisor(outcome: Outcome) -> bool:
    """Tell the supervisor how this rank ended. It returns False if there is none, or if that fails."""
    if not is_supervised():
        return False
    sys.stdout.flush()
    draft = Path(os.environ[_RELAY], f"draft.{console.process_rank()}")
    try:
        draft.write_text(json.dumps(outcome))
        draft.rename(draft.with_stem("outcome"))
    except OSError:
        return False
    return True
