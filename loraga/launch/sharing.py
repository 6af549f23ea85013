"""Lets the processes of one launch on one host read and tokenize the data once between them."""

import fcntl
import hashlib
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import psutil

from loraga.data.files.spool import Spool
from loraga.errors import LoRAGAError
from loraga.storage import writing

Result = TypeVar("Result")


class HostShare:
    """The first process to ask for a result makes it. The others wait for it, and open its files."""

    def __init__(self, starter: int, settings: str) -> None:
        """`starter` is the id of the process that started the ranks, and `settings` is all that decides the results."""
        launch = f"{starter} {psutil.Process(starter).create_time()} {settings}"
        self._folder = Path(tempfile.gettempdir(), f"loraga-data-{_digest(launch)}")

    def __call__(self, name: str, make: Callable[[], Result]) -> Result:
        path = self._folder / _digest(name)
        with self._locked():
            if not path.exists():
                result, draft = make(), path.with_suffix(".partial")
                with writing(draft), draft.open("wb") as file:
                    _Pickler(file, path).dump(result)
                draft.rename(path)
            with path.open("rb") as file:
                return _Unpickler(file).load()

    def clear(self) -> None:
        """Remove the files. Results that were opened stay usable, and one that is asked for later is made again."""
        if self._folder.exists():
            with suppress(BlockingIOError), self._locked(fcntl.LOCK_NB):  # The lock's holder will clear it later.
                shutil.rmtree(self._folder, ignore_errors=True)

    @contextmanager
    def _locked(self, flags: int = 0) -> Iterator[None]:
        """The lock is on the folder itself. If that is removed while a process waits, the process makes a new one."""
        while True:
            with ExitStack() as stack:
                try:
                    with writing(self._folder), suppress(FileExistsError):
                        self._folder.mkdir(mode=0o700)
                    descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                    stack.callback(os.close, descriptor)
                    found = os.fstat(descriptor)
                    if found.st_uid != os.getuid() or found.st_mode & 0o022:
                        raise LoRAGAError(f"{self._folder} is open to other users, so it can't be trusted. Remove it.")
                    fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
                    if not os.path.samestat(found, self._folder.stat()):
                        continue
                except FileNotFoundError:
                    continue
                yield
                return


class _Pickler(pickle.Pickler):
    """A spool's content goes into a file of its own, so that nobody has to hold it in memory."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path, self._count = path, 0

    def persistent_id(self, value: object) -> Any:
        if not isinstance(value, Spool):
            return None
        self._count += 1
        return value.save(self._path.with_suffix(f".{self._count}"))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> Spool:
        return Spool(saved)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]
