"""Reads a source as records. A file's format is told from its content."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow

from loraga.data.files.json_rows import read_json_rows
from loraga.data.files.opening import ZIP, as_text, unpacked
from loraga.data.files.tables import UsedColumns, read_table
from loraga.errors import InputError


@dataclass(eq=False, repr=False)
class GivenRows:
    """Rows in memory: dicts, or a data set of the `datasets` library."""

    rows: Iterable[Any]

    def __str__(self) -> str:
        return "the given data"


Source = Path | GivenRows
Record = dict[str, Any]
UNLOADED = ...  # This stands for the value of a column that was not loaded. It is the same in every process.

_SHORT_FLOATS = {pyarrow.float16(): np.float16, pyarrow.float32(): np.float32}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted workbook. Save the sheet as .xlsx or CSV",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself",
    b".{257}ustar[\0 ]": "a tar archive. Unpack it",
    b"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Write it with the data set's to_parquet() or to_json()",
}
_ENCODING_ADVICE = ", or name its encoding in dataset_encoding, such as gbk or cp1252"


def read_records(
    source: Source, used_columns: UsedColumns, encoding: str | None, say: Callable[[str], None]
) -> Iterator[tuple[str, Record]]:
    """Each record, with its place in the source, such as "line 7". `encoding` is that of a text file, if it is named.

    `say` gets a sentence about each part of a file that is passed over.
    """
    if isinstance(source, GivenRows):
        yield from _read_given(source)
        return
    with unpacked(source) as (file, suffix):
        start = file.read(300)
        file.seek(0)
        for magic, what in _FOREIGN.items():
            if re.match(magic, start, re.DOTALL):
                raise InputError(f"{source} is {what}.")
        if start.startswith(b"PAR1"):
            records = _read_parquet(file, source, used_columns)
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))
        elif start.startswith(ZIP):
            from loraga.data.files.workbook import read_workbook

            yield from ((f"row {number}", record) for number, record in read_workbook(file, source, used_columns, say))
        else:
            with as_text(file, source, encoding, _ENCODING_ADVICE) as text:
                is_json = _is_json(text.read(2**16), suffix)
                text.seek(0)
                rows = read_json_rows(text, source) if is_json else read_table(text, source, used_columns)
                yield from ((f"line {line}", record) for line, record in rows)


def _is_json(start: str, suffix: str) -> bool:
    """A table's title may start with a bracket, and a broken .jsonl is still no table."""
    start = start.lstrip().lstrip("\ufeff")
    after_bracket = start[1:].lstrip()[:1] if start[:1] in ("[", "{") else None
    if after_bracket in ('"', "{", "]"):
        return True
    return suffix not in (".csv", ".tsv") and (after_bracket is not None or suffix.startswith(".json"))


def _read_given(given: GivenRows) -> Iterator[tuple[str, Record]]:
    rows: Any = given.rows
    features = getattr(rows, "features", None) or {}
    class_labels = {name: feature.names for name, feature in features.items() if hasattr(feature, "int2str")}
    # A data set is read as its Parquet file would be, unless the user has given it a transform.
    if features and getattr(rows, "format", {}).get("type") != "custom":
        rows = (record for table in rows.with_format("arrow").iter(256) for record in _arrow_records(table))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(
                f"{given}, row {number}: expected a dict of columns, but found {repr(row)[:40]}. Give a list of dicts, "
                "one split of a data set, or a DataFrame's to_dict('records')."
            )
        try:
            record = _as_json_values(row)
        except RecursionError as error:
            raise InputError(f"{given}, row {number}: the row is nested too deeply") from error
        for name, labels in class_labels.items():
            if isinstance(record.get(name), int):  # A label's name is what a model should write, and -1 is no label.
                record[name] = labels[record[name]] if record[name] >= 0 else None
        yield f"row {number}", record


def _as_json_values(value: Any) -> Any:
    """A copy of `value` as it would come from a JSON file, with lists for tuples, arrays and tensors."""
    if isinstance(value, Mapping):
        return {str(key): _as_json_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_values(item) for item in value]
    if isinstance(value, float | np.floating):
        return _restored(value, None)
    return _as_json_values(value.tolist()) if hasattr(value, "tolist") else value


def _read_parquet(file: IO[bytes], path: Path, used_columns: UsedColumns) -> Iterator[Record]:
    """Only the columns that are used are loaded, and those that hold mappings, since a reward may look into any."""
    from pyarrow.parquet import ParquetFile

    try:
        table = ParquetFile(file, buffer_size=2**20, arrow_extensions_enabled=True)
        schema = table.schema_arrow
        used = used_columns(schema.names) or schema.names
        mappings = [field.name for field in schema if pyarrow.types.is_struct(field.type) or _holds_json(field.type)]
        columns = [name for name in schema.names if name in used or name in mappings]
        # pandas stores its index under a name like __index_level_0__.
        rest = {name: UNLOADED for name in schema.names if name not in columns and not name.startswith("__")}
        for batch in table.iter_batches(256, columns=columns):
            yield from (record | rest for record in _arrow_records(batch))
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged ({error})") from error


def _arrow_records(batch: pyarrow.RecordBatch | pyarrow.Table) -> list[Record]:
    kinds = {field.name: field.type for field in batch.schema}
    return [{name: _restored(row[name], kinds[name]) for name in row} for row in batch.to_pylist()]


def _holds_json(kind: pyarrow.DataType) -> bool:
    """`datasets` stores mappings whose keys differ from row to row as their JSON."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _restored(value: Any, kind: pyarrow.DataType) -> Any:
    """The value as it was before Arrow stored it."""
    if isinstance(value, str) and _holds_json(kind):
        return json.loads(value)
    if isinstance(value, float | np.floating):
        # NaN is pandas' missing value. A float32's shortest form is the number that was written.
        return None if math.isnan(value) else float(str(_SHORT_FLOATS.get(kind, type(value))(value)))
    if isinstance(value, dict):  # Arrow gives each mapping all the keys that any row has.
        return {key: _restored(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        inner = getattr(kind, "value_type", kind)
        return value if pyarrow.types.is_integer(inner) else [_restored(item, inner) for item in value]
    return str(value) if isinstance(value, Decimal) else value
