"""A server for Paddle's `TCPStore` clients that listens on one address. Paddle's own listens on every interface.

A request is a command, a key and perhaps a value. Keys and values are a length followed by that many bytes.
"""

import contextlib
import socket
import socketserver
import struct
import threading

# These are the numbers of `Command` and `ReplyType` in Paddle's tcp_store.h.
_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = 1, 2, 3
_CODE, _LENGTH, _NUMBER = struct.Struct("i"), struct.Struct("N"), struct.Struct("q")


class StoreServer(socketserver.ThreadingTCPServer):
    """It serves from threads of this process, until `close` is called or the process ends."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int = 0) -> None:
        super().__init__((host, port), _Client)
        self.address = f"{host}:{self.server_address[1]}"
        self.values: dict[bytes, bytes] = {}
        self.changed = threading.Condition()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # This wakes the serving thread, which would sleep for half a second.
        self.shutdown()
        self.server_close()


class _Client(socketserver.StreamRequestHandler):
    server: StoreServer
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self.wfile.write(self._answer(self._read_number(_CODE), self._read_bytes()))

    def _answer(self, command: int, key: bytes) -> bytes:
        values, changed = self.server.values, self.server.changed
        if command == _SET:
            value = self._read_bytes()
            with changed:
                values[key] = value
                changed.notify_all()
            return b""
        if command == _ADD:
            addend = self._read_number(_NUMBER)
            with changed:
                total = int(values.get(key, b"0")) + addend
                values[key] = b"%d" % total
                changed.notify_all()
            return _NUMBER.pack(total)
        if command == _WAIT:
            with changed:
                changed.wait_for(lambda: key in values)
            return _CODE.pack(_STOP_WAIT)
        if command == _CHECK:
            return _CODE.pack(_READY if key in values else _NOT_READY)
        if command == _GET and key in values:  # A client waits for a key before it gets it.
            return _LENGTH.pack(len(values[key])) + values[key]
        raise ConnectionError("this is no client of a store")

    def _read_number(self, layout: struct.Struct) -> int:
        return layout.unpack(self._read(layout.size))[0]

    def _read_bytes(self) -> bytes:
        return self._read(self._read_number(_LENGTH))

    def _read(self, size: int) -> bytes:
        if size > 2**24:
            raise ConnectionError("this is no client of a store, whose values are short addresses")
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError("the client has left")
        return data
