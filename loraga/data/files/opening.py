"""Opens a file as bytes or as text. Its first bytes tell whether it is compressed, and how it is encoded."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from backports import zstd

from loraga.errors import InputError, abbreviate
from loraga.storage import reading

MAX_ROW_CHARACTERS = 2**24
TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS} characters"
ARCHIVE_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
ZIP = b"PK\x03\x04"
_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\\(\xb5/\xfd": zstd.open,
}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, gzip.BadGzipFile)


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """The content, and the suffix that it would have as a file of its own. A workbook stays as it is."""
    with reading(path), ExitStack() as stack:
        if not path.is_file():  # A pipe can't be read twice, or by several ranks.
            raise InputError(f"{path} is not a regular file")
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        name = path.stem if path.suffix.lower() in ARCHIVE_SUFFIXES else path.name
        start = file.read(16)
        file.seek(0)
        openers = [opener for magic, opener in _OPENERS.items() if re.match(magic, start)]
        try:
            if openers:
                file = stack.enter_context(openers[0](file))
            elif start.startswith(ZIP):
                archive = zipfile.ZipFile(file)
                if "xl/workbook.xml" not in archive.namelist():
                    name = _only_member(archive, path)
                    file = stack.enter_context(archive.open(name))
            file.seek(0)
            yield file, Path(name).suffix.lower()
        except _DAMAGE as error:
            raise InputError(f"{path} is a truncated or damaged archive or workbook ({error})") from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> str:
    members = [m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")]
    names = [member.filename for member in members]
    if "mimetype" in names:
        raise InputError(f"{path} is an OpenDocument file. Save the sheet as .xlsx or CSV.")
    if len(names) != 1:
        raise InputError(f"{path} is a zip archive of {len(names)} files ({abbreviate(names)}). Unpack it.")
    if members[0].flag_bits & 1 or members[0].compress_type not in _ZIP_METHODS:
        raise InputError(f"{path} is encrypted, or packed by a method that Python lacks. Unpack it.")
    return names[0]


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
        text.seek(0)
        text.reconfigure(errors="replace")
        line, label = 1, text.encoding.removesuffix("-sig").upper()
        while chunk := text.read(2**20):
            before, broken, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
            line += before.count("\n")
            if broken:
                break
        raise InputError(
            f"{name}, line {line}: the text is not valid {label}. Save the file as UTF-8{advice}."
        ) from error
