"""Opens bytes as text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import chardet

from loraga.errors import InputError

MAX_ROW_CHARACTERS = 2**24
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters"

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Rows may hold a terminal's colour codes, which would make the file look binary.
_WITHOUT_CONTROLS = bytes.maketrans(bytes(range(1, 32)), b" " * 31)


@contextmanager
def as_text(file: IO[bytes], name: object, legacy: str | None = None, advice: str = "") -> Iterator[io.TextIOWrapper]:
    """Unicode is recognized. Anything else has the `legacy` encoding, since those can't be told apart.

    Every kind of line end reads as a newline. `name` and `advice` are for the message about undecodable text.
    """
    found = chardet.detect(
        file.read(2**17).translate(_WITHOUT_CONTROLS),
        include_encodings=["ascii", *_UNICODE],
        no_match_encoding="ascii",
        empty_input_encoding="ascii",
        compat_names=False,
    )["encoding"]
    encoding = found if found in _UNICODE else legacy or "utf-8"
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
