"""Lets a rank reach the others through its watchdog. This works before Paddle is imported, and when Paddle hangs."""

import itertools
import json
import os
import queue
import subprocess
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from loraga import console
from loraga.compat.distributed import shared_token
from loraga.compat.imports import child_command
from loraga.errors import InputError, JobFailedError, raise_problems
from loraga.launch.watchdog import Message, RankInfo

_OWN_END_SECONDS = 2  # Ranks often fail together, so each gets this long to end with its own message.
_commands = itertools.count()  # A process may run one command after another.


class Peers:
    def __init__(self, timeout: float) -> None:
        endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
        if len({endpoint.startswith("127.") for endpoint in endpoints}) > 1:
            raise InputError(
                "a host's name maps to its loopback address, at which the others can't reach it. "
                "Give Paddle's launcher each host's own address with --host."
            )
        job = f"watchdog {endpoints} {next(_commands)}"
        token = shared_token(job)
        self._info = RankInfo(console.process_rank(), endpoints, token.hex() if token else job, timeout)
        command = child_command("from loraga.launch.watchdog import main; main()")
        self._watchdog = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._has_ended = threading.Event()
        self._send(asdict(self._info))
        threading.Thread(target=self._listen, daemon=True).start()

    def set_timeout(self, seconds: float) -> None:
        self._send({"timeout": seconds})

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Wait for all ranks, however long they take, and raise on all if they don't have the same `facts`."""
        self._send({"part": facts})
        answer = self._answers.get()
        if "failure" in answer:
            raise JobFailedError(*answer["failure"])
        parts, problems = answer["parts"], []
        for name in dict.fromkeys(name for part in parts for name in part):
            values = [json.dumps(part.get(name), sort_keys=True, ensure_ascii=False) for part in parts]
            differing = [index for index, value in enumerate(values) if value != values[0]]
            if differing:
                first, second = (f"{values[index]} for {self._info.describe(index)}" for index in (0, differing[0]))
                problems.append(f"{name} is {first}, but {second}")
        raise_problems(problems, "the hosts would not run the same job")

    def close(self, status: int, message: str) -> None:
        """A status other than 0 ends every other rank with this message."""
        self._has_ended.set()
        self._send({"outcome": [status, message]})
        self._watchdog.wait()

    def _send(self, message: Message) -> None:
        assert self._watchdog.stdin is not None
        with suppress(BrokenPipeError):  # `_listen` reports a watchdog that has died.
            self._watchdog.stdin.write(f"{json.dumps(message)}\n".encode())
            self._watchdog.stdin.flush()

    def _listen(self) -> None:
        assert self._watchdog.stdout is not None
        failure: list[Any] = [1, f"the watchdog of {self._info.describe(self._info.process_rank)} has died"]
        for message in map(json.loads, self._watchdog.stdout):
            if "failure" in message:
                failure = message["failure"]
                break
            self._answers.put(message)
        self._answers.put({"failure": failure})
        if not self._has_ended.wait(_OWN_END_SECONDS):  # The main thread is at work, or waits for a lost peer.
            os.write(2, f"\nerror: {failure[1]}\n".encode(errors="backslashreplace"))
            os._exit(failure[0])
