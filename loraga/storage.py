"""Files and folders that appear complete or not at all, with errors that name the file."""

import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from loraga.errors import InputError, LoRAGAError


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "loraga"
    return Path(os.environ.get("LORAGA_CACHE") or default).expanduser()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"could not read {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in any failure to write it. A full disk's own error has no file name."""
    try:
        yield
    except OSError as error:
        raise LoRAGAError(f"could not write {path}: {error.strerror or error}") from error


def write_text(path: Path, text: str) -> None:
    with writing(path), path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """The file appears, or replaces an earlier one, only once it is complete."""
    draft = hidden_beside(path, "partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def json_text(content: Any) -> str:
    return json.dumps(content, indent=1, ensure_ascii=False)


def write_json(path: Path, content: Any) -> None:
    write_text(path, json_text(content) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        stored = path.read_bytes()
    try:
        content = json.loads(stored)
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Restore or remove it.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is damaged: it should hold a JSON object. Restore or remove it.")
    return content


def link_or_copy(source: Path, path: Path) -> None:
    """A hard link takes no room, and outlives its source. Some file systems have none."""
    with writing(path):
        try:
            path.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, path)


def hidden_beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def look_again(path: Path) -> bool:
    """Whether `path` exists. NFS remembers "not found" until the folders above it are opened anew, which this does."""
    for folder in reversed(path.absolute().parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    return path.exists()


def wait_until_visible(path: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not look_again(path) and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()


def clear_leftovers(folder: Path, results: str) -> None:
    """Remove the hidden drafts that a killed process left in `folder`. `results` is a pattern for their names."""
    for path in folder.iterdir():
        if re.fullmatch(rf"\.({results})\.(partial|parts|removed)", path.name):
            with writing(path):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def remove_folder(folder: Path) -> None:
    """Rename, then delete, so that an interrupted removal leaves no half of a result."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        renamed = hidden_beside(folder, "removed")
        shutil.rmtree(renamed, ignore_errors=True)
        with writing(folder):
            folder.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty hidden folder that becomes `folder` if the block succeeds.

    What stood at `folder` is replaced, so callers check first that it may be.
    """
    folder = Path(os.path.abspath(folder))
    staging = hidden_beside(folder, "partial")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with writing(staging):
            staging.mkdir(parents=True)
        yield staging
        remove_folder(folder)
        with writing(folder):
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
