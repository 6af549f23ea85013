"""Reads a data file as records, telling its format from its content."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from loraga.data.files.archives import ZIP, unpacked
from loraga.data.files.json_rows import read_json_rows
from loraga.data.files.tables import UsedColumns, read_table
from loraga.data.files.text import as_text
from loraga.errors import InputError

Record = dict[str, Any]
UNLOADED = object()  # This stands for the value of a column that was not loaded.

_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted workbook. Save the sheet as .xlsx or CSV",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself",
    b".{257}ustar[\0 ]": "a tar archive. Unpack it",
    b"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Write it with the data set's to_parquet() or to_json()",
}
_ENCODING_ADVICE = ", or name its encoding in dataset_encoding, such as gbk or cp1252"


def read_records(
    path: Path, used_columns: UsedColumns, encoding: str | None, say: Callable[[str], None]
) -> Iterator[tuple[str, Record]]:
    """Each record, with its place in the file, such as "line 7". `encoding` is that of a text file, if it is named.

    `say` gets a sentence about each part of the file that is passed over.
    """
    with unpacked(path) as (file, suffix):
        start = file.read(300)
        file.seek(0)
        for magic, what in _FOREIGN.items():
            if re.match(magic, start, re.DOTALL):
                raise InputError(f"{path} is {what}.")
        if start.startswith(b"PAR1"):
            from loraga.data.files.parquet import read_parquet

            records = read_parquet(file, path, used_columns, UNLOADED)
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        elif start.startswith(ZIP):
            from loraga.data.files.workbook import read_workbook

            yield from ((f"row {number}", record) for number, record in read_workbook(file, path, used_columns, say))
        else:
            with as_text(file, path, encoding, _ENCODING_ADVICE) as text:
                is_json = _is_json(text.read(2**16), suffix)
                text.seek(0)
                rows = read_json_rows(text, path) if is_json else read_table(text, path, used_columns)
                yield from ((f"line {line}", record) for line, record in rows)


def _is_json(start: str, suffix: str) -> bool:
    """A table's title may start with a bracket, and a broken .jsonl is still no table."""
    start = start.lstrip().lstrip("\ufeff")
    after_bracket = start[1:].lstrip()[:1] if start[:1] in ("[", "{") else None
    if after_bracket in ('"', "{", "]"):
        return True
    return suffix not in (".csv", ".tsv") and (after_bracket is not None or suffix.startswith(".json"))
