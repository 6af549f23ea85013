"""A rollout engine in a child process, reached over a private pipe."""

import os
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from loraga.compat.distributed import LAUNCHER_VARIABLES
from loraga.compat.imports import child_command, import_frameworks
from loraga.errors import LoRAGAError
from loraga.rollout.interface import Completion, EngineModel, Request, Sampling, WeightStream


class ProcessEngine:
    """Calls come from one thread at a time. If the child dies, the present or next call raises the cause."""

    def __init__(self, held: EngineModel, device: str) -> None:
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = child_command(f"from {__name__} import serve; serve({theirs.fileno()})")
        self.process = subprocess.Popen(
            command,
            env={key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)},
            stdin=subprocess.PIPE,  # it closes when this process ends, however that happens
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        self._send((held, device))
        self._receive()

    def refit(self, weights: WeightStream) -> None:
        self._send(("refit",))
        try:
            for name, tensor in weights:
                self._send((name, tensor.numpy()))
        except Exception:  # not Ctrl-C, which may have cut a message short, so that no answer would come
            self._end_stream(is_whole=False)
            raise
        self._end_stream(is_whole=True)

    def _end_stream(self, *, is_whole: bool) -> None:
        self._send(is_whole)
        self._receive()

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        self._send(("sample", requests, sampling))
        return self._receive()

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()
        self._log.close()

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            raise self._death() from None

    def _receive(self) -> Any:
        try:
            result, failure = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if failure:
            raise LoRAGAError(failure)
        return result

    def _death(self) -> LoRAGAError:
        status = self.process.wait()
        cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL:
            return LoRAGAError(f"the rollout engine's process {cause}. If nobody killed it, memory ran out.")
        self._log.seek(0)
        return LoRAGAError(f"the rollout engine's process {cause}\n{self._log.read().decode(errors='replace')[-2000:]}")


class _Abandoned(Exception):
    """The trainer's stream failed midway."""


def serve(descriptor: int) -> None:
    """The child's side."""
    from loraga.compat.cpu import reuse_freed_memory
    from loraga.compat.quiet import silence_dependencies

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    reuse_freed_memory()
    silence_dependencies()
    import_frameworks(mute=True)
    import paddle

    from loraga.rollout.engine import LocalEngine

    # The trainer needs rollouts to finish its step. Importing Paddle would have replaced this setting.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(descriptor)
    held, device = connection.recv()
    paddle.set_device(device)
    engine = LocalEngine(held)
    connection.send((None, None))

    def incoming() -> Iterator[tuple[str, paddle.Tensor]]:
        while not isinstance(message := connection.recv(), bool):
            yield message[0], paddle.to_tensor(message[1])
        if not message:
            raise _Abandoned

    def refit() -> None:
        weights = incoming()
        try:
            engine.refit(weights)
        finally:
            for _ in weights:  # the trainer reads the answer only once it has sent everything
                pass

    calls: dict[str, Any] = {"refit": refit, "sample": engine.sample}
    answer: tuple[Any, str | None]
    while True:
        name, *arguments = connection.recv()
        try:
            answer = (calls[name](*arguments), None)
        except _Abandoned:
            answer = (None, None)
        except LoRAGAError as error:
            answer = (None, str(error))
        except Exception:
            answer = (None, f"the rollout engine failed:\n{traceback.format_exc()}")
        connection.send(answer)
