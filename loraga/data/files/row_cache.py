"""Keeps checked and tokenized rows for other ranks and later launches, in a folder that is always safe to delete.

An entry is a `RowFile` named KEY.CHECKSUM.arrow. The key covers all that decides its rows, and the checksum its bytes.
"""

import fcntl
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

import loraga
from loraga import console
from loraga.data.files.readers import Source
from loraga.data.files.row_file import Columns, Fill, RowFile, temporary_rows
from loraga.errors import InputError, LoRAGAError
from loraga.storage import cache_root, look_again, reading

LEAST_BYTES = 2**20  # Smaller data takes about a second, so each process reads it anew and no copy stays behind.
_MOST_BYTES = 20 * 10**9
_KEPT_SECONDS = 14 * 24 * 3600
_SPARED_SECONDS = 3600  # An entry that was used this recently stays even in a full cache, as ranks are about to ask.
_LIBRARIES = ("jinja2", "numpy", "openpyxl", "pyarrow", "tokenizers")


def cached_rows(description: str, columns: Columns, fill: Fill) -> RowFile:
    """The rows that `fill` gives. `description` must cover all that decides them, apart from this package's code.

    The first process to ask writes them. The others wait for it, and open its file.
    """
    folder = cache_root() / f"rows-{os.getuid()}"  # Users may share a cache, but not each other's text.
    key = hashlib.sha256(ascii([description, _code_digest()]).encode()).hexdigest()[:32]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError("it is open to other users")
        rows = _find(folder, key)
        if rows is None:
            rows = _write_once(folder, key, columns, fill)
        _prune(folder)
        return rows
    except (OSError, LoRAGAError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(error, InputError) or not isinstance(cause, OSError):
            raise
        _warn_once(
            f"the data can't be cached in {folder} ({cause.strerror or cause}), so each process prepares it anew. "
            "Set LORAGA_CACHE to another folder."
        )
    return temporary_rows(columns, fill)


def digests_if_large(sources: Sequence[Source]) -> list[str] | None:
    """A digest of each file's content, if the sources are files that are worth caching."""
    paths = [source for source in sources if isinstance(source, Path) and os.path.isfile(source)]
    if len(paths) < len(sources) or sum(path.stat().st_size for path in paths) < LEAST_BYTES:
        return None
    return list(map(_file_digest, paths))


def _find(folder: Path, key: str) -> RowFile | None:
    for path in folder.glob(f"{key}.*.arrow"):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            file = path.open("rb")
            fcntl.flock(file, fcntl.LOCK_SH)  # This tells `_prune` that the entry is in use.
            if path.name == f"{key}.{_checksum(file)}.arrow":
                with suppress(OSError):  # A read-only cache still serves what it has.
                    os.utime(path)
                return RowFile(file)
            file.close()
            console.warn_from_any_rank(f"the cached rows in {path} are damaged, so they are made again.")
            path.unlink()
    return None


def _write_once(folder: Path, key: str, columns: Columns, fill: Fill) -> RowFile:
    lock = FileLock(folder / f"{key}.lock", mode=0o600)
    try:
        held = lock.acquire(timeout=5)
    except Timeout:
        console.say("Waiting for another process that is preparing the same data.")
        held = lock.acquire()
    with held:
        look_again(folder / key)  # Another host may have written it while this one waited for the lock.
        rows = _find(folder, key)
        if rows is not None:
            return rows
        for leftover in folder.glob(f"{key}.*.partial"):  # Its writer was killed.
            leftover.unlink(missing_ok=True)
        descriptor, name = tempfile.mkstemp(".partial", f"{key}.", folder)
        draft, file = Path(name), os.fdopen(descriptor, "rb")
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
            RowFile.write(draft, columns, fill)
            draft.rename(folder / f"{key}.{_checksum(file)}.arrow")
        except BaseException:
            file.close()
            draft.unlink(missing_ok=True)
            raise
        return RowFile(file)


def _prune(folder: Path) -> None:
    """Remove what has long been unused, and what was used least recently if there is too much."""
    statuses = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            statuses[path] = path.stat()
    total = 0
    for path, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
        total += status.st_size
        if time.time() - status.st_mtime > (_SPARED_SECONDS if total > _MOST_BYTES else _KEPT_SECONDS):
            with suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # This fails while any process uses the file.
                path.unlink()


def _file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return _checksum(file)


def _checksum(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while block := file.read(2**20):
        digest.update(block)
    return digest.hexdigest()[:32]


@cache
def _code_digest() -> str:
    """It covers the source itself, since a checkout changes while its version stays."""
    sources = sorted(Path(loraga.__file__).parent.rglob("*.py"))
    described = [loraga.__version__, sys.version, *map(version, _LIBRARIES), *map(_file_digest, sources)]
    return hashlib.sha256(" ".join(described).encode()).hexdigest()


@cache
def _warn_once(message: str) -> None:
    console.warn_from_any_rank(message)
