"""Reads the one sheet of an .xlsx workbook that has the data."""

import datetime
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape

from loraga.data.files.tables import HEADER_WITHIN, UsedColumns, check_header, choose_header, no_header_error
from loraga.errors import InputError, abbreviate

_PLAIN_FORMATS = ("General", "@", "0")


@dataclass(frozen=True)
class _Ambiguous:
    """A cell whose stored value may not be what its author saw."""

    what: str


_Cells = tuple[int, list[str | _Ambiguous]]  # This is a row's number, and its cells.


def read_workbook(
    file: IO[bytes], path: Path, used_columns: UsedColumns, say: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    with _openpyxl_errors(path):
        values, formulas = (openpyxl.load_workbook(file, read_only=True, data_only=only) for only in (True, False))

        def rows(title: str) -> Iterator[_Cells]:
            sheets: list[Any] = [book[title] for book in (values, formulas)]
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs write a wrong size.
            for number, pair in enumerate(zip(*(sheet.iter_rows() for sheet in sheets), strict=True), 1):
                yield number, [_cell(*cells) for cells in zip(*pair, strict=True)]

        titles, headers = [sheet.title for sheet in values.worksheets], {}
        for title in titles:
            tops = [(number, [str(cell) for cell in cells]) for number, cells in islice(rows(title), HEADER_WITHIN)]
            chosen = choose_header(tops, used_columns)
            if chosen is not None:
                headers[title] = tops[chosen]
        if len(headers) > 1:
            names = abbreviate([repr(title) for title in headers])
            raise InputError(f"{path}: the sheets {names} all hold data. Keep one in a file.")
        if not headers:
            raise no_header_error(path, "in any sheet")
        title, (start, header) = headers.popitem()
        for other in titles:
            if other != title and any(any(cells) for _, cells in rows(other)):
                say(f"the sheet {other!r} is not read, as it has no header that names the columns")
        used = check_header(header, used_columns, f"{path}, row {start}")
        for number, cells in _filled_down(islice(rows(title), start, None), _merged_ranges(values[title])):
            named = list(zip_longest(header, cells, fillvalue=""))
            for name, cell in named:
                if isinstance(cell, _Ambiguous) and name in used:
                    advice = "Format the column as text, and retype it."
                    raise InputError(f"{path}, row {number}: {name} is {cell.what}. {advice}")
            if any(name != cell for name, cell in named[: len(header)]):  # Otherwise this row repeats the header.
                yield number, {name: str(cell) for name, cell in named if name or cell}


@contextmanager
def _openpyxl_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # These are about styles and extensions, which don't matter here.
            yield
    except InputError:
        raise
    except Exception as error:  # The XML parser and openpyxl fail in many ways.
        raise InputError(f"{path} is a damaged workbook ({error})") from error


def _merged_ranges(sheet: Any) -> dict[int, dict[int, int]]:
    """For each row at which merged cells begin, the index of each one's first column, with its last row."""
    ranges: dict[int, dict[int, int]] = {}
    with sheet._get_source() as source:  # A workbook that is read a row at a time doesn't give them otherwise.
        for _, element in iterparse(source):
            if element.tag.endswith("}mergeCell"):
                bounds: Any = range_boundaries(element.attrib["ref"])
                left, top, _, bottom = bounds
                ranges.setdefault(top, {})[left - 1] = bottom
            element.clear()
    return ranges


def _filled_down(rows: Iterator[_Cells], merged: dict[int, dict[int, int]]) -> Iterator[_Cells]:
    """A merged cell shows its value beside each of its rows, and stores it only in the first."""
    shown: dict[int, tuple[str | _Ambiguous, int]] = {}
    for number, cells in rows:
        is_blank = not any(cells)
        shown = {column: (value, last) for column, (value, last) in shown.items() if number <= last}
        for column, last in merged.get(number, {}).items():
            shown[column] = cells[column] if column < len(cells) else "", last
        for column, (value, _) in shown.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
        if not is_blank:  # Otherwise all of this row is merged into the one above.
            yield number, cells


def _cell(cell: Any, formula: Any) -> str | _Ambiguous:
    value = cell.value
    if value is None:
        is_unknown = formula.data_type == "f" and cell.data_type != "str"
        return _Ambiguous(f"the formula {formula.value}, without its result") if is_unknown else ""
    if cell.data_type == "e":
        return _Ambiguous(f"the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _Ambiguous(f"the date or time {value}, which could be written in many ways")
    if cell.number_format not in _PLAIN_FORMATS or (cell.number_format == "0" and value % 1):
        return _Ambiguous(f"the number {value}, shown in the format {cell.number_format}")
    return str(value) if isinstance(value, int) else f"{value:.15g}"  # A sheet shows at most 15 digits.
