"""Reads JSON Lines and JSON arrays a row at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from loraga.data.files.opening import MAX_ROW_CHARACTERS, TOO_LONG
from loraga.errors import InputError

_CHUNK = 2**16
_BLANK = re.compile(r"[\s\ufeff]*")  # Files that were joined may have byte-order marks inside.


class Number(str):
    """A JSON number with a fraction or an exponent, as it was written: 1.50 stays 1.50."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(key for key in keys if keys.count(key) > 1)!r} occurs twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_constant=lambda name: None)


class _Cursor:
    """A position in a file, with as much of what follows as the next row needs."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._index = "", 0
        self.line = 1

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: {cause}")

    def _read_more(self) -> bool:
        rest = self._text[self._index :]
        if len(rest) > MAX_ROW_CHARACTERS:
            raise self.error(TOO_LONG)
        more = self._file.read(min(max(_CHUNK, len(rest)), MAX_ROW_CHARACTERS + 1 - len(rest)))
        self._text, self._index = rest + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._index, end)
        self._index = end

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            self._advance(_BLANK.match(self._text, self._index).end())  # type: ignore[union-attr]
            if self._index < len(self._text) or not self._read_more():
                return self._text[self._index : self._index + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._index += found
        return found

    def row(self) -> dict[str, Any]:
        if self.peek() != "{":
            found = self._text[self._index : self._index + 20].split("\n")[0]
            raise self.error(f"expected a JSON object in braces, but found {repr(found) if found else 'the end'}")
        while True:
            try:
                row, end = _DECODER.raw_decode(self._text, self._index)
            except json.JSONDecodeError as error:
                # A token can't span lines, so an error before the last line that was read is a real one.
                below = self._text.count("\n", self._index, error.pos)
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    where = f" on line {self.line + below}" if below else ""
                    raise self.error(f"not valid JSON: {error.msg.removesuffix(' at')}{where}") from error
            except RecursionError as error:
                raise self.error("the row is nested too deeply") from error
            except ValueError as error:
                raise self.error(str(error)) from error
            else:
                self._advance(end)
                return row


def read_json_rows(file: TextIO, path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    cursor = _Cursor(file, path)
    in_array = cursor.take("[")
    ends = ("", "]") if in_array else ("",)
    while cursor.peek() not in ends:
        yield cursor.line, cursor.row()
        cursor.take(",")
    if in_array and not cursor.take("]"):
        raise cursor.error("the array is never closed. Is the file truncated?")
    if cursor.peek():
        raise cursor.error("there is more text after the array")
