"""Reads CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from loraga.data.files.opening import MAX_ROW_CHARACTERS, TOO_LONG
from loraga.errors import InputError

_DELIMITERS = (",", ";", "\t", "|")
HEADER_WITHIN = 50  # The header is looked for in this many lines.

# It is given a row's cells, and returns those that name the columns to read. There are none if the row is no header.
UsedColumns = Callable[[list[str]], Collection[str]]


def read_table(file: TextIO, path: Path, used_columns: UsedColumns) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    start, header, dialect = _find_header(file, path, used_columns)
    if not header:
        return
    used = check_header(header, used_columns, f"{path}, line {start}")
    width = max(index + 1 for index, name in enumerate(header) if name.strip())
    needed = max(header.index(name) + 1 for name in used)
    # A cell too many pushes the others to the right. Unnamed columns before the first named one hold an index.
    first_named = next(index for index, name in enumerate(header) if name.strip())
    unnamed = [index for index, name in enumerate(header) if index > first_named and not name.strip()]
    if dialect["delimiter"] == "\t" and _is_unquoted(file, path, start, len(header)):
        dialect["quoting"] = csv.QUOTE_NONE
    hint = f"Put quotes around text that contains {dialect['delimiter']!r} or a line break."
    for line, cells in _rows(file, path, start, dialect):
        if not any(cell.strip() for cell in cells) or cells == header:  # Files that were joined repeat the header.
            continue
        has_extra = any(cell.strip() for cell in cells[len(header) :])
        if hidden := [index + 1 for index in unnamed if index < len(cells) and cells[index].strip()]:
            raise InputError(
                f"{path}, line {line}: the row is ambiguous, as its cell {hidden[0]} has text under an unnamed column. "
                f"{hint} If it is a column of its own, give it a name."
            )
        if len(cells) < needed or has_extra:
            raise InputError(f"{path}, line {line}: the row has {len(cells)} cells, but the header has {width}. {hint}")
        yield line, dict(zip(header, cells, strict=False))


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LONG}")
        if "\0" in line:
            raise InputError(f"{path}, line {number}: this is not text. It holds a NUL character.")
        yield line


def choose_header(candidates: Iterable[tuple[int, list[str]]], used_columns: UsedColumns) -> int | None:
    """The first of these numbered lines that names the columns, so that titles and notes above it are passed over.

    "Text" may as well be a title or a value, so it counts only on the first line, and only if nothing better follows.
    """
    weak, first_line = None, None
    for index, (line, cells) in enumerate(candidates):
        if first_line is None and any(cell.strip() for cell in cells):
            first_line = line
        used = [name.strip().casefold() for name in used_columns(cells)]
        if used and used != ["text"]:
            return index
        if used and weak is None and line == first_line:
            weak = index
    return weak


def check_header(header: list[str], used_columns: UsedColumns, place: str) -> Collection[str]:
    """The columns to read."""
    used = used_columns(header)
    if twice := [name for name in used if header.count(name) > 1]:
        raise InputError(f"{place}: two columns are called {twice[0]!r}")
    return used


def no_header_error(path: Path, detail: str) -> InputError:
    return InputError(
        f"{path}: no header names the prompt's and the answer's columns ({detail}). "
        "Add a header, or set src_field and tgt_field."
    )


def _find_header(file: TextIO, path: Path, used_columns: UsedColumns) -> tuple[int, list[str], dict[str, Any]]:
    """The header's line, its cells and the dialect in which it has them."""
    first_lines = []
    readings: list[tuple[int, list[str], dict[str, Any]]] = []

    def candidates() -> Iterator[tuple[int, list[str]]]:
        """Each line under each delimiter. They are read lazily, since a row below the header may be broken."""
        for number, line in enumerate(islice(_lines(file, path), HEADER_WITHIN), 1):
            if line.strip():
                first_lines.append(f"line {number} is {line.strip()[:80]!r}")
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter), [])
                # In the style "a, b" the space belongs to the delimiter. Anywhere else it belongs to the text.
                spaced = len(cells) > 1 and [c.strip() for c in cells] == [cells[0], *(c[1:] for c in cells[1:])]
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced), [])
                readings.append((number, header, {"delimiter": delimiter, "skipinitialspace": spaced}))
                yield number, header

    chosen = choose_header(candidates(), used_columns)
    if chosen is None and first_lines:
        raise no_header_error(path, first_lines[0])
    return (0, [], {}) if chosen is None else readings[chosen]


def _rows(file: TextIO, path: Path, start: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(islice(_lines(file, path), start, None), strict=True, **dialect)
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        cause = 'a quote opens and is not closed at the end of its cell. Inside quotes, write " as "".'
        raise InputError(f"{path}, line {line}: {TOO_LONG if 'field limit' in str(error) else cause}") from error


def _is_unquoted(file: TextIO, path: Path, start: int, width: int) -> bool:
    """Whether a TSV file was written with no quoting at all, as is common.

    That is so if every line is a whole row, while its quotes don't pair up or pair up across lines.
    """
    count = 0
    for line in islice(_lines(file, path), start, None):
        count += 1
        if line.strip() and line.count("\t") != width - 1:
            return False
    try:
        return sum(1 for _ in _rows(file, path, start, {"delimiter": "\t"})) != count
    except InputError:
        return True
