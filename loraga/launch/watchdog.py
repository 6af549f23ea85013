"""The process beside each rank that gives its signs of life, and ends it when the job has failed elsewhere.

A thread could not do this: a rank that computes, or waits for a device, may hold Python's lock for any time.
The last rank's watchdog is the hub, and the others connect to it. All messages are lines of JSON:

    timeout   rank → watchdog         the value of `peer_timeout`
    part      rank → watchdog → hub   one rank's value for a gather
    parts     hub → watchdog → rank   every rank's value
    outcome   rank → watchdog         the command has ended, with this status and message
    failure   to everyone             the job is over, with this status and message
    alive     hub ↔ watchdog          the heartbeat
"""

import asyncio
import hmac
import json
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

Message = dict[str, Any]

_TICK = 0.25  # Time is counted in these steps, so that a job that is suspended as a whole loses none.
_START_SECONDS = 60  # A peer that has never been heard gets this much longer.
_DELIVERY_SECONDS = 10  # For so long, a failure is kept for the ranks that have not connected yet.
_KILL_SECONDS = 6  # A rank that has been told of a failure has this long to end by itself.
_LONGEST_LINE = 2**26


def is_alive(process: psutil.Process) -> bool:
    return _status(process) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def is_frozen(process: psutil.Process) -> bool:
    """Whether a signal or a debugger has stopped it. A process that computes or waits is not frozen."""
    return _status(process) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _status(process: psutil.Process) -> str:
    try:
        return process.status() if process.is_running() else psutil.STATUS_DEAD
    except psutil.Error:
        return psutil.STATUS_DEAD


@dataclass(frozen=True)
class RankInfo:
    """What a rank tells its watchdog first."""

    process_rank: int
    endpoints: list[str]  # These are the launcher's `host:port` for each rank, which Paddle itself leaves unused.
    token: str
    timeout: float

    def describe(self, process_rank: int) -> str:
        return f"rank {process_rank} on {self.endpoints[process_rank].rpartition(':')[0]}"


class _Watchdog:
    def __init__(self, info: RankInfo) -> None:
        self._info, self._timeout = info, info.timeout
        self._rank, self._name = psutil.Process(os.getppid()), info.describe(info.process_rank)
        self._hub = len(info.endpoints) - 1
        self._is_hub = info.process_rank == self._hub
        watched = range(self._hub) if self._is_hub else [self._hub]
        self._silence: dict[int, float] = dict.fromkeys(watched, -_START_SECONDS)  # seconds, for each peer
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._parts: dict[int, Any] = {}
        self._unsent: list[Message] = []
        self._failure: Message | None = None
        self._rank_has_ended = self._is_stopping = False
        self._wake_up = asyncio.Event()

    async def run(self, from_rank: asyncio.StreamReader) -> None:
        tasks = [asyncio.create_task(work) for work in (self._hear_rank(from_rank), self._connect())]
        frozen = failed = 0.0  # For so many seconds, the rank has been frozen and the job has failed.
        while not self._rank_has_ended or (self._failure and not self._all_connected() and failed < _DELIVERY_SECONDS):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake_up.wait(), _TICK)
            self._wake_up.clear()
            self._send({"alive": True})
            frozen = frozen + _TICK if is_frozen(self._rank) else 0.0
            if frozen > self._timeout:
                self._fail(1, f"{self._name} has been frozen for {self._timeout:g} s, which is peer_timeout")
            if not is_alive(self._rank):  # A child of the rank may keep its pipe open.
                self._note_death()
            self._count_silence()
            failed = failed + _TICK if self._failure else 0.0
            if self._failure and not self._rank_has_ended and (frozen or failed > _KILL_SECONDS):
                print(f"error: {self._failure['failure'][1]}", file=sys.stderr, flush=True)
                self._rank_has_ended = True
                with suppress(psutil.Error):
                    self._rank.kill()
        if self._failure:  # A connection that closes at once may lose its last message.
            await asyncio.sleep(2 * _TICK)
        self._is_stopping = True
        for task in tasks:
            task.cancel()

    def _note_death(self) -> None:
        if not self._rank_has_ended and self._failure is None:
            message = f"{self._name} was killed or has crashed. If nobody killed it, its host may be out of memory."
            print(f"error: {message}", file=sys.stderr, flush=True)
            self._fail(1, message)
        self._rank_has_ended = True

    def _all_connected(self) -> bool:
        return len(self._links) == len(self._silence)

    def _count_silence(self) -> None:
        for peer in self._silence:
            self._silence[peer] += _TICK
            if self._silence[peer] > self._timeout and not self._rank_has_ended:
                cause = "Its host is down or frozen, or the link to it is cut."
                if peer not in self._links:
                    cause = "It has never been heard: check that the hosts reach each other and have the same secret."
                silent = f"{self._info.describe(peer)} has given no sign of life for {self._timeout:g} s"
                self._fail(1, f"{silent}, which is peer_timeout. {cause}")

    def _fail(self, status: int, message: str) -> None:
        """Only the first failure is passed on, since the later ones follow from it."""
        if self._failure is None:
            self._failure = {"failure": [status, message]}
            self._send(self._failure, later=True)
            _tell_rank(self._failure)

    def _send(self, message: Message, *, later: bool = False) -> None:
        """Send to the connected watchdogs. With `later`, also to those that connect afterwards."""
        if later and not self._all_connected():
            self._unsent.append(message)
        for link in self._links.values():
            if not link.is_closing():
                link.write(_line(message))

    def _add_part(self, process_rank: int, part: Any) -> None:
        if not self._is_hub:
            self._send({"part": part}, later=True)
            return
        self._parts[process_rank] = part
        if len(self._parts) == len(self._info.endpoints):
            message = {"parts": [self._parts.pop(index) for index in sorted(self._parts)]}
            self._send(message)
            _tell_rank(message)

    async def _hear_rank(self, reader: asyncio.StreamReader) -> None:
        async for message in _messages(reader):
            self._timeout = message.get("timeout", self._timeout)
            if "part" in message:
                self._add_part(self._info.process_rank, message["part"])
            if "outcome" in message:
                status, text = message["outcome"]
                self._rank_has_ended = True
                if status:
                    self._fail(status, f"{self._name} has ended the job: {text}")
                self._wake_up.set()
        self._note_death()

    async def _connect(self) -> None:
        host, _, port = self._info.endpoints[self._hub].rpartition(":")
        if self._is_hub:
            try:
                self._server = await asyncio.start_server(self._serve_connection, host, port, limit=_LONGEST_LINE)
            except OSError as error:
                self._fail(1, f"{self._name} can't listen for heartbeats on port {port}: {error.strerror or error}")
        while not self._is_hub and not self._links and not self._is_stopping:
            with suppress(OSError):
                await self._serve_connection(*await asyncio.open_connection(host, port, limit=_LONGEST_LINE))
            await asyncio.sleep(0.1)

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One connection. Each side first proves that it belongs to this job, and any other is dropped."""
        writer.write(f"{self._greeting(self._info.process_rank)}\n".encode())
        with suppress(OSError, ValueError, asyncio.CancelledError):
            greeting = await reader.readline()
            peer = int(greeting.split(b" ")[0])
            if peer in self._silence and hmac.compare_digest(greeting.strip(), self._greeting(peer).encode()):
                self._links[peer], self._silence[peer] = writer, 0.0
                writer.writelines(map(_line, self._unsent or [{"alive": True}]))
                async for message in _messages(reader):
                    self._hear_peer(peer, message)
        writer.close()

    def _greeting(self, process_rank: int) -> str:
        return f"{process_rank} {hmac.new(self._info.token.encode(), b'%d' % process_rank, 'sha256').hexdigest()}"

    def _hear_peer(self, peer: int, message: Message) -> None:
        self._silence[peer] = 0.0
        if "failure" in message:
            self._fail(*message["failure"])
        elif "part" in message:
            self._add_part(peer, message["part"])
        elif "parts" in message:
            _tell_rank(message)


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    while (line := await reader.readline()).endswith(b"\n"):
        yield json.loads(line)


def _line(message: Message) -> bytes:
    return f"{json.dumps(message)}\n".encode()


def _tell_rank(message: Message) -> None:
    with suppress(BrokenPipeError), open(1, "wb", closefd=False) as pipe:
        pipe.write(_line(message))


async def _watch() -> None:
    reader = asyncio.StreamReader(_LONGEST_LINE)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    await _Watchdog(RankInfo(**json.loads(await reader.readline()))).run(reader)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to every process, and the rank may still save.
    asyncio.run(_watch())
