"""Opens bytes as text."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from loraga.errors import InputError

MAX_ROW_CHARACTERS = 2**24
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters"


@contextmanager
def as_text(file: IO[bytes], name: object, encoding: str | None = None, advice: str = "") -> Iterator[io.TextIOWrapper]:
    """The file has the encoding that its byte-order mark or else `encoding` names. Without either, it is Unicode.

    Every kind of line end reads as a newline. `name` and `advice` are for the message about undecodable text.
    """
    start = file.read(4)
    if encoding is None or start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = json.detect_encoding(start)
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # This reads it with or without a byte-order mark.
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)
    try:
        yield text
    except UnicodeError as error:
        line, label = _undecodable_line(text), text.encoding.removesuffix("-sig").upper()
        raise InputError(
            f"{name}, line {line}: the text is not valid {label}. Save the file as UTF-8{advice}."
        ) from error


def _undecodable_line(text: io.TextIOWrapper) -> int:
    line = 1
    text.seek(0)
    text.reconfigure(errors="replace")
    while chunk := text.read(2**20):
        before, broken, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
        line += before.count("\n")
        if broken:
            break
    return line
