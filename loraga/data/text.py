"""Opens a text file in whatever Unicode encoding it was saved."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loraga.errors import InputError

MAX_ROW_CHARACTERS = 2**24
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def detect_encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    little, big = start[1::2].count(0), start[::2].count(0)  # UTF-16 gives each ASCII character a zero byte
    if max(little, big) > len(start) / 16:
        return "utf-16-le" if little > big else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Every kind of line end reads as a newline."""
    with path.open("rb") as file:
        encoding = detect_encoding(file.read(1024))
        file.seek(0)
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError as error:
            name = encoding.removesuffix("-sig").upper()
            line = _undecodable_line(path, encoding)
            raise InputError(f"{path}, line {line}: the text is not valid {name}. Save the file as UTF-8.") from error


def _undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
        while chunk := file.read(2**20):
            before, broken, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
            line += before.count("\n")
            if broken:
                break
    return line
