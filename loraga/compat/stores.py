"""Opens the TCP stores through which ranks find each other. Each is a `StoreServer`, with Paddle's clients."""

import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paddle.base import core

from loraga import console
from loraga.compat.store_server import StoreServer
from loraga.errors import LoRAGAError

_POLL_SECONDS = 10  # After this long, Paddle's own retries and its error take over.
_ARRIVAL_SECONDS = 900  # Paddle's own store waits as long.


def install(*, is_served: bool) -> None:
    """Make every rank a client of the job's store. Unless it `is_served` already, rank 0 serves it."""
    join = functools.partial(_join_job, core.create_or_get_global_tcp_store, is_served)
    core.create_or_get_global_tcp_store = functools.cache(join)


def for_group(shared: Any, host: str, group_id: int, *, hosting: bool) -> Any:
    """A new store, whose address goes through the `shared` one."""
    key = f"loraga/store/{group_id}"
    if hosting:
        shared.set(key, StoreServer(host).address)
    host, port = shared.get(key).decode().split(":")
    return core.TCPStore(host, int(port), False, 1)


def visit_job_store() -> None:
    """On an accelerator under Paddle's launcher, rank 0 runs Paddle's own server.

    That sets up a log line when its first client leaves. If the process is exiting by then, the logger is gone and
    it aborts. So one client comes and goes at the start.
    """
    _is_open(*_job_address())


def _job_address() -> tuple[str, int]:
    host, port = (os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]).split(":")
    return host, int(port)


def _join_job(open_store: Callable[[], Any], is_served: bool) -> Any:
    host, port = _job_address()
    if console.process_rank() == 0 and not is_served:
        StoreServer(host, port)
    deadline = time.monotonic() + _POLL_SECONDS
    while not _is_open(host, port) and time.monotonic() < deadline:
        time.sleep(0.1)  # Paddle would sleep for three seconds.

    # Paddle opens its own server on rank 0. With a world of no ranks it also sends no request, which matters
    # because this call keeps Python's lock from a server in the same process.
    true_values = {name: os.environ[name] for name in ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")}
    os.environ.update(PADDLE_TRAINER_ID="1", PADDLE_TRAINERS_NUM="0")
    try:
        store = open_store()
    finally:
        os.environ.update(true_values)

    # Gloo gives up on a peer after 30 seconds, so no rank goes on until all are here.
    processes = int(os.environ["PADDLE_TRAINERS_NUM"])
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    arrived = store.add("loraga/arrivals", 1)
    while arrived < processes:
        if time.monotonic() > deadline:
            raise LoRAGAError(f"only {arrived} of the job's {processes} ranks have started after {_ARRIVAL_SECONDS} s")
        time.sleep(0.02)
        arrived = store.add("loraga/arrivals", 0)
    return store


def _is_open(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=1) as connection:
        if connection.getsockname() != connection.getpeername():
            return True
        # The socket happened to get that same port as its own, and has connected to itself. It is reset, because a
        # normal close would block the port for a minute.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return False
