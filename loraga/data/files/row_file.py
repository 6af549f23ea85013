"""Keeps rows on disk, in an Arrow IPC file, so that a large data set takes next to no memory."""

import json
import os
import sys
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow

from loraga.storage import writing

Columns = dict[str, str]  # This gives each column's Arrow type, such as "binary" or "int32".
# It passes each row's values to the function that it is given, and returns a summary that JSON can hold.
Fill = Callable[[Callable[..., None]], Any]

_BATCH_BYTES = 2**16  # To read one row is to read its whole batch.


class RowFile:
    """The file stays open, so it may be deleted. It isn't mapped, or every page that was read would stay resident."""

    def __init__(self, file: IO[bytes]) -> None:
        weakref.finalize(self, file.close)  # Any lock on the file lasts as long as these rows.
        reader = pyarrow.ipc.open_file(pyarrow.OSFile(f"/dev/fd/{file.fileno()}"))
        _, metadata = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
        self.summary, self._starts = json.loads(metadata["summary"])
        self._batch = lru_cache(maxsize=1)(reader.get_batch)

    @staticmethod
    def write(path: Path, columns: Columns, fill: Fill) -> None:
        schema, folder = pyarrow.schema(columns), Path(tempfile.gettempdir())
        waiting: list[tuple[Any, ...]] = []
        waiting_bytes, starts = 0, [0]  # These are the index of each batch's first row, and last the number of rows.

        def write_batch(metadata: dict[str, str] | None = None) -> None:
            arrays = [_array(kind, [row[index] for row in waiting]) for index, kind in enumerate(columns.values())]
            with writing(folder):
                writer.write_batch(pyarrow.RecordBatch.from_arrays(arrays, schema=schema), custom_metadata=metadata)
            starts.append(starts[-1] + len(waiting))
            waiting.clear()

        def append(*values: Any) -> None:
            nonlocal waiting_bytes
            waiting.append(values)
            waiting_bytes += sum(map(sys.getsizeof, values))
            if waiting_bytes >= _BATCH_BYTES:
                write_batch()
                waiting_bytes = 0

        with writing(folder):
            writer = pyarrow.ipc.new_file(str(path), schema)
        summary = fill(append)
        write_batch()
        write_batch({"summary": json.dumps([summary, starts])})  # An empty last batch carries the summary.
        with writing(folder):
            writer.close()

    def __len__(self) -> int:
        return self._starts[-1]

    def value(self, column: str, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect_right(self._starts, index) - 1
        return self._batch(number)[column][index - self._starts[number]].as_py()

    def values(self, column: str) -> Iterator[Any]:
        """A whole column in order, which is much quicker than asking for each value."""
        for number in range(len(self._starts) - 1):
            yield from self._batch(number)[column].to_pylist()

    def numbers(self, column: str) -> np.ndarray:
        """A whole numeric column. Each part is copied, so that its batch doesn't stay in memory."""
        return np.concatenate([np.from_dlpack(self._batch(n)[column]).copy() for n in range(len(self._starts) - 1)])


class JoinedFile(RowFile):
    """Reads several files as one."""

    def __init__(self, files: Sequence[RowFile], summary: Any) -> None:
        self._files, self.summary = files, summary
        self._starts = [0, *accumulate(map(len, files))]

    def value(self, column: str, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect_right(self._starts, index) - 1
        return self._files[number].value(column, index - self._starts[number])

    def numbers(self, column: str) -> np.ndarray:
        return np.concatenate([file.numbers(column) for file in self._files])


def _array(kind: str, values: list[Any]) -> pyarrow.Array:
    """`pyarrow.array` would import pandas, which takes half a second and 40 MB."""
    if kind == "binary":
        parts = [np.cumsum([0, *map(len, values)], dtype=np.int32), b"".join(values)]
    else:
        parts = [np.array(values, kind)]
    buffers = [None, *map(pyarrow.py_buffer, parts)]  # The first one would mark nulls.
    return pyarrow.Array.from_buffers(pyarrow.type_for_alias(kind), len(values), buffers)


def temporary_rows(columns: Columns, fill: Fill) -> RowFile:
    """Rows for this process alone. The file has no name, so even a killed process leaves none."""
    with tempfile.TemporaryFile() as file:
        RowFile.write(Path("/dev/fd", str(file.fileno())), columns, fill)
        return RowFile(os.fdopen(os.dup(file.fileno()), "rb"))
