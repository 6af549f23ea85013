"""Ordered messages between CPU ranks, with sends that don't wait and receives that don't time out.

Gloo offers neither: its sends block, and every call gives up after 30 seconds.
"""

import hmac
import json
import queue
import secrets
import socket
import struct
import threading
from typing import Any

from loraga.compat.distributed import shared_token
from loraga.errors import PeerLostError

_HEADER = struct.Struct("<qq")  # It holds a message's channel and its size.
_TOKEN_BYTES = 32


class Mailbox:
    def __init__(self, store: Any, host: str, process_rank: int) -> None:
        self._store = store
        self._process_rank = process_rank
        self._outgoing: dict[int, socket.socket] = {}
        self._inboxes: dict[tuple[int, int], queue.SimpleQueue[bytearray | None]] = {}
        self._gone: set[int] = set()
        self._lock = threading.Lock()
        # Anyone who reaches the store can read it, so a token goes there only if the job has no secret.
        shared = shared_token(f"mailbox {process_rank}")
        self._token = shared or secrets.token_bytes(_TOKEN_BYTES)
        self._listener = socket.create_server((host, 0))
        address = [host, self._listener.getsockname()[1], None if shared else self._token.hex()]
        store.set(f"loraga/mailbox/{process_rank}", json.dumps(address))
        threading.Thread(target=self._accept, daemon=True).start()

    def send(self, peer: int, channel: int, payload: bytes = b"") -> None:
        try:
            if peer not in self._outgoing:
                host, port, token = json.loads(self._store.get(f"loraga/mailbox/{peer}"))
                connection = self._outgoing[peer] = socket.create_connection((host, port))
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                token = shared_token(f"mailbox {peer}") or bytes.fromhex(token)
                connection.sendall(token + _HEADER.pack(self._process_rank, 0))
            self._outgoing[peer].sendall(_HEADER.pack(channel, len(payload)) + payload)
        except OSError as error:
            raise PeerLostError(f"rank {peer} has ended") from error

    def receive(self, peer: int, channel: int) -> bytearray:
        payload = self._inbox(peer, channel).get()
        if payload is None:
            self._inbox(peer, channel).put(None)
            raise PeerLostError(f"rank {peer} has ended")
        return payload

    def _inbox(self, peer: int, channel: int) -> "queue.SimpleQueue[bytearray | None]":
        with self._lock:
            if (peer, channel) not in self._inboxes:
                inbox = self._inboxes[peer, channel] = queue.SimpleQueue()
                if peer in self._gone:
                    inbox.put(None)
            return self._inboxes[peer, channel]

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._drain, args=(self._listener.accept()[0],), daemon=True).start()

    def _drain(self, connection: socket.socket) -> None:
        peer = None
        with connection:
            try:
                if not hmac.compare_digest(_read(connection, _TOKEN_BYTES), self._token):
                    return
                peer, _ = _HEADER.unpack(_read(connection, _HEADER.size))
                while True:
                    channel, size = _HEADER.unpack(_read(connection, _HEADER.size))
                    self._inbox(peer, channel).put(_read(connection, size))
            except OSError:
                if peer is None:
                    return
                with self._lock:
                    self._gone.add(peer)
                    for (sender, _), inbox in self._inboxes.items():
                        if sender == peer:
                            inbox.put(None)


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        received = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionError("closed")
        rest = rest[received:]
    return data
