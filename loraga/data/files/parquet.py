"""Reads Parquet a few rows at a time, with the values that the rows had before they were stored."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow
import pyarrow.parquet

from loraga.data.files.tables import UsedColumns
from loraga.errors import InputError

_SHORT_FLOATS = {pyarrow.float16(): np.float16, pyarrow.float32(): np.float32}


def read_parquet(file: IO[bytes], path: Path, used_columns: UsedColumns, unloaded: object) -> Iterator[dict[str, Any]]:
    """Columns that nothing uses have the value `unloaded`. A reward may look into any mapping."""
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, arrow_extensions_enabled=True)
        schema = table.schema_arrow
        used = used_columns(schema.names) or schema.names
        columns = [field.name for field in schema if field.name in used or _holds_mappings(field.type)]
        # pandas stores its index under a name like __index_level_0__.
        rest = {name: unloaded for name in schema.names if name not in columns and not name.startswith("__")}
        kinds = {field.name: field.type for field in schema}
        for batch in table.iter_batches(256, columns=columns):
            for row in batch.to_pylist():
                yield {name: _restored(row[name], kinds[name]) for name in row} | rest
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged ({error})") from error


def _is_json(kind: pyarrow.DataType) -> bool:
    """`datasets` stores mappings whose keys differ from row to row as their JSON."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_mappings(kind: pyarrow.DataType) -> bool:
    return pyarrow.types.is_struct(kind) or _is_json(kind)


def _restored(value: Any, kind: pyarrow.DataType) -> Any:
    if isinstance(value, str) and _is_json(kind):
        return json.loads(value)
    if isinstance(value, float | np.floating):
        # NaN is pandas' missing value. A float32's shortest form is the number that was written.
        return None if math.isnan(value) else float(str(_SHORT_FLOATS.get(kind, float)(value)))
    if isinstance(value, dict):  # Arrow gives each mapping all the keys that any row has.
        return {key: _restored(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and not pyarrow.types.is_integer(inner := getattr(kind, "value_type", kind)):
        return [_restored(item, inner) for item in value]
    return str(value) if isinstance(value, Decimal) else value
