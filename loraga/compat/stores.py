"""Opens the TCP stores through which CPU ranks find each other.

A store's server logs each client that leaves, and sets that log line up when the first one does. If that is
while the server's process exits, the logger is gone and the process aborts. So the process that hosts a store
connects to it once, at the start.
"""

import functools
import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from paddle.base import core

from loraga import console

_POLL_SECONDS = 10  # After this long, Paddle's own retries and its error take over.


def for_group(shared: Any, host: str, group_id: int, *, hosting: bool) -> Any:
    """A new store, whose address goes through the `shared` one."""
    key = f"loraga/store/{group_id}"
    if not hosting:
        host, port = shared.get(key).decode().split(":")
        return core.TCPStore(host, int(port), False, 1)
    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    store = core.TCPStore(host, port, True, 1)
    _connect_once(host, port)
    shared.set(key, f"{host}:{port}")
    return store


def without_delay(open_store: Callable[[], Any]) -> Callable[[], Any]:
    """A rank that comes before rank 0 has opened the job's store would sleep for three seconds."""

    @functools.cache
    def open_when_ready() -> Any:
        host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
        if not host:
            return open_store()
        if console.process_rank() == 0:
            store = open_store()
            _connect_once(host, int(port))
            return store
        deadline = time.monotonic() + _POLL_SECONDS
        while not _connect_once(host, int(port)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return open_store()

    return open_when_ready


def _connect_once(host: str, port: int) -> bool:
    """Connect and leave. False if nobody listens."""
    try:
        with socket.create_connection((host, port), timeout=1) as connection:
            if connection.getsockname() != connection.getpeername():
                return True
            # The socket happened to get that same port as its own, and has connected to itself. It is reset,
            # because a normal close would block the port for a minute.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    except OSError:
        pass
    return False
