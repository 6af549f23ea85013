"""A list of byte strings on disk, so that a data set's size costs 8 bytes of memory a row."""

import shutil
import tempfile
import weakref
from array import array
from pathlib import Path
from typing import IO

from loraga.storage import writing


class Spool:
    def __init__(self, saved: tuple[Path, array] | None = None) -> None:
        """It starts empty, or with what `save` returned."""
        self._file: IO[bytes] = saved[0].open("rb") if saved else tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = saved[1] if saved else array("q", [0])

    def append(self, item: bytes) -> None:
        """Add `item`. All items are added before the first is read."""
        try:
            self._file.write(item)
        except OSError:
            with writing(Path(tempfile.gettempdir())):
                raise
        self._ends.append(self._ends[-1] + len(item))

    def save(self, path: Path) -> tuple[Path, array]:
        self._file.seek(0)
        with writing(path), path.open("wb") as copy:
            shutil.copyfileobj(self._file, copy)
        return path, self._ends

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        self._file.seek(self._ends[index])
        return self._file.read(self._ends[index + 1] - self._ends[index])
