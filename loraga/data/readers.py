"""Reads a data file as records, telling its format from its content."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loraga.data.json_rows import read_json_rows
from loraga.data.tables import UsedColumns, read_table
from loraga.data.text import open_text
from loraga.errors import InputError

Record = dict[str, Any]

_FOREIGN = {
    b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself",
}


def read_records(path: Path, used_columns: UsedColumns) -> Iterator[tuple[str, Record]]:
    """Each record, with its place in the file, such as "line 7"."""
    try:
        if not path.is_file():  # a pipe, which can't be read twice or by several ranks
            raise InputError(f"{path} is not a regular file")
        with path.open("rb") as raw:
            start = raw.read(32)
        for magic, what in _FOREIGN.items():
            if start.startswith(magic):
                raise InputError(f"{path} is {what}.")
        if start.startswith(b"PAR1"):
            yield from _read_parquet(path, used_columns)
            return
        with open_text(path) as file:
            text = file.read(2**16).lstrip().lstrip("\ufeff")
            file.seek(0)
            after_bracket = text[1:].lstrip()[:1] if text[:1] in ("[", "{") else None
            is_table = path.suffix.lower() in (".csv", ".tsv")
            # A table's title may start with a bracket, and a broken .jsonl is still no table.
            is_json = after_bracket in ('"', "{", "]") or (
                not is_table and (after_bracket is not None or path.suffix.lower().startswith(".json"))
            )
            rows = read_json_rows(file, path) if is_json else read_table(file, path, used_columns)
            yield from ((f"line {line}", record) for line, record in rows)
    except OSError as error:
        raise InputError(f"could not read {path}: {error.strerror or error}") from error


def _read_parquet(path: Path, used_columns: UsedColumns) -> Iterator[tuple[str, Record]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path, buffer_size=2**20)
        columns = list(used_columns(table.schema_arrow.names)) or None
        rows = (row for batch in table.iter_batches(256, columns=columns) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is truncated or damaged ({error})") from error
