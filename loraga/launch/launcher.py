"""Starts a command's ranks on this host and supervises them.

Paddle's launcher is not used: it writes the environment, with any token in it, into its logs, and its ranks listen on
every interface. Here rank 0 prints straight to the command's output, and each rank leaves its outcome in a temporary
folder.
"""

import contextlib
import datetime
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from loraga import console
from loraga.compat.distributed import SECRET_VARIABLE, SERVED_STORE_VARIABLE
from loraga.compat.store_server import StoreServer
from loraga.errors import JobFailedError
from loraga.launch.degrees import launched_processes
from loraga.launch.watchdog import is_alive, is_frozen

_RELAY, _SUPERVISOR = "LORAGA_RELAY", "LORAGA_SUPERVISOR"
LAUNCH_DATE = "LORAGA_LAUNCH_DATE"  # Ranks that start around midnight must still give a chat template the same date.
_LOOPBACK = "127.0.0.1"
_TICK = 0.1  # seconds

TERMINATED = 128 + signal.SIGTERM  # the exit status
_Outcome = tuple[int, str]  # an exit status, and the message for a failure


def launch(module: str, argv: Sequence[str], processes: int, device: str, peer_timeout: float) -> None:
    """Run `module`'s `main` on `processes` ranks, and raise the first failure. No rank outlives this call."""
    with contextlib.ExitStack() as stack:
        sigterm = DeferredSigterm()
        sigterm.begin()
        stack.callback(sigterm.end)
        relay = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loraga-", ignore_cleanup_errors=True)))
        store = stack.enter_context(contextlib.closing(StoreServer(_LOOPBACK)))
        root = str(Path(__file__).parents[2])
        (relay / "rank.py").write_text(
            f"import sys\nif {root!r} not in sys.path:\n    sys.path.insert(0, {root!r})\n"
            f"from loraga.cli import main_of\nsys.exit(main_of({module!r})(sys.argv[1:]))\n"
        )
        (relay / "secret").write_text(secrets.token_hex())
        command = [sys.executable, "-u", str(relay / "rank.py"), *argv, "--device", device]
        ranks, date = [], datetime.date.today().isoformat()
        for number in range(processes):
            with (relay / f"log.{number}").open("wb") as log:
                output = None if number == 0 else log
                rank = psutil.Popen(
                    command,
                    env=_environment(number, processes, device, store.address, relay, date),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is the supervisor's to handle.
                )
            stack.callback(_kill, rank)
            ranks.append(rank)
        stack.callback(_suspend, ranks)  # Otherwise the last ranks to be killed could report the loss of the first.
        status, message = _supervise(ranks, relay, sigterm, peer_timeout)
        sigterm.has_arrived = False  # The ranks' outcome already reports the signal, so it is not raised again.
    if status:
        raise JobFailedError(status, message)


def _environment(
    number: int, processes: int, device: str, store_address: str, relay: Path, date: str
) -> dict[str, str]:
    """This process's environment, with what Paddle's launcher would add to it for rank `number`."""
    endpoints = [f"{_LOOPBACK}:{6170 + index}" for index in range(processes)]  # They only name the ranks.
    added = {
        _RELAY: relay,
        _SUPERVISOR: os.getpid(),
        LAUNCH_DATE: date,
        SECRET_VARIABLE: relay / "secret",
        SERVED_STORE_VARIABLE: 1,
        "PADDLE_MASTER": store_address,
        "PADDLE_NNODES": 1,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_CURRENT_ENDPOINT": endpoints[number],
        # Left alone, these libraries listen at the host's outside address.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    for name in ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"):
        added[name] = processes
    for name in ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"):
        added[name] = number
    if device == "cpu":
        added |= {"PADDLE_DISTRI_BACKEND": "gloo", "CUSTOM_DEVICE_ROOT": ""}
    else:
        added[f"FLAGS_selected_{device}s"] = number  # Paddle counts among the visible devices.
    if device not in ("cpu", "gpu"):
        added |= {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": device}
    environment = os.environ | {name: str(value) for name, value in added.items()}
    environment.pop("NCCL_COMM_ID", None)  # NCCL would listen at this address, whatever the interface.
    return environment


def _supervise(ranks: list[psutil.Popen], relay: Path, sigterm: "DeferredSigterm", peer_timeout: float) -> _Outcome:
    frozen_seconds = [0.0] * len(ranks)
    is_passed_on = False
    while True:
        if sigterm.has_arrived and not is_passed_on:
            is_passed_on = True
            for rank in ranks:
                with contextlib.suppress(psutil.Error):
                    rank.terminate()
        # A rank reports before it ends, so the reports are read second.
        ended = [number for number, rank in enumerate(ranks) if not is_alive(rank)]
        reports = sorted(relay.glob("outcome.*"), key=lambda path: path.stat().st_mtime_ns)
        for path in reports:
            status, message = json.loads(path.read_text())
            if status:
                return status, message
        if len(reports) == len(ranks):
            return 0, ""
        for number, rank in enumerate(ranks):
            if number in ended and relay / f"outcome.{number}" not in reports:
                return _unreported_death(number, int(rank.wait() or 0), relay)
            frozen_seconds[number] = frozen_seconds[number] + _TICK if is_frozen(rank) else 0.0
            if frozen_seconds[number] > peer_timeout:
                return 1, f"rank {number} has been frozen for {peer_timeout:g} s, which is peer_timeout"
        time.sleep(_TICK)


def _unreported_death(number: int, status: int, relay: Path) -> _Outcome:
    if status == -signal.SIGTERM:
        return TERMINATED, "terminated"
    if status == -signal.SIGKILL:
        return 1, f"rank {number} was killed (SIGKILL). If nobody killed it, the host ran out of memory."
    cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    last_output = (relay / f"log.{number}").read_text(errors="replace")[-2000:]
    return 1, f"rank {number} {cause}\n{last_output}".rstrip()


def _suspend(ranks: list[psutil.Popen]) -> None:
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            rank.suspend()


def _kill(rank: psutil.Popen) -> None:
    """Kill a rank and what it has started. Its process group holds even the children that it has left behind."""
    members: list[psutil.Process] = [rank]
    with contextlib.suppress(psutil.Error):
        members += rank.children(recursive=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(rank.pid, signal.SIGKILL)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.02)
    rank.poll()  # This removes the dead process from the system's table.


def is_supervised() -> bool:
    """Whether `launch` has started this process."""
    return _RELAY in os.environ


def starter_of_ranks() -> int:
    """The id of the process that started this host's ranks, or is about to."""
    return os.getpid() if launched_processes() is None else int(os.environ.get(_SUPERVISOR, os.getppid()))


def end_with_starter() -> None:
    """End this process when the one that started it ends."""
    try:
        starter = psutil.Process(starter_of_ranks())
    except psutil.NoSuchProcess:
        os._exit(1)

    def watch() -> None:
        while is_alive(starter):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def report_to_supervisor(status: int, message: str) -> bool:
    """Tell the supervisor how this rank ended. It returns False if there is none, or if that fails."""
    if not is_supervised():
        return False
    sys.stdout.flush()
    draft = Path(os.environ[_RELAY], f"draft.{console.process_rank()}")
    try:
        draft.write_text(json.dumps([status, message]))
        draft.rename(draft.with_stem("outcome"))
    except OSError:
        return False
    return True


class DeferredSigterm:
    """Puts off SIGTERM, by which a scheduler takes a job's hosts away, until the job has saved its work."""

    def __init__(self) -> None:
        self.has_arrived = False
        self._previous: Any = None

    def begin(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()  # No other thread may handle signals.
        if is_main and self._previous is None:
            self._previous = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL
            signal.siginterrupt(signal.SIGTERM, False)  # Paddle would take an interrupted read for a lost peer.

    def _note(self, *unused: object) -> None:
        self.has_arrived = True

    def end(self) -> None:
        """Go back to the earlier handling. A signal that has arrived meanwhile takes effect now."""
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
            self._previous = None
            if self.has_arrived:
                signal.raise_signal(signal.SIGTERM)
