"""Lets the processes of one launch on one host read and tokenize the data once between them."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from filelock import FileLock, Timeout

from loraga.errors import LoRAGAError
from loraga.storage import writing

if TYPE_CHECKING:
    from loraga.data.files.row_file import Columns, Fill, RowFile


class HostShare:
    """The first process to ask for some rows writes them. The others wait for it, and open its file."""

    def __init__(self, starter: int, settings: str) -> None:
        """`starter` is the id of the process that started the ranks, and `settings` is all that decides the rows."""
        launch = f"{starter} {psutil.Process(starter).create_time()} {settings}"
        self._folder = Path(tempfile.gettempdir(), f"loraga-data-{_digest(launch)}")
        self._lock = FileLock(self._folder.with_suffix(".lock"))

    def __call__(self, name: str, columns: "Columns", fill: "Fill") -> "RowFile":
        from loraga.data.files.row_file import RowFile  # A command's --help shouldn't wait for Arrow's import.

        path = self._folder / f"{_digest(name)}.arrow"
        with writing(self._folder), self._lock:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            status = self._folder.lstat()
            if status.st_uid != os.getuid() or status.st_mode & 0o022:
                raise LoRAGAError(f"{self._folder} is open to other users, so it can't be trusted. Remove it.")
            if not path.exists():
                draft = path.with_suffix(f".{os.getpid()}.partial")
                RowFile.write(draft, columns, fill)
                draft.rename(path)
            return RowFile(path)

    def clear(self) -> None:
        """Remove the files. Rows that were opened stay usable, and those that are asked for later are written again."""
        if self._folder.exists():
            with suppress(Timeout), self._lock.acquire(timeout=0):  # Whoever holds the lock will clear them later.
                shutil.rmtree(self._folder, ignore_errors=True)
                Path(self._lock.lock_file).unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]
