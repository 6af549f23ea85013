"""Finds the files that `dataset_name_or_path` means."""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loraga.data.files import archives
from loraga.errors import InputError, abbreviate

_DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls", ".arrow")
_NOT_DATA = re.compile(r"(readme|license)(\.md|\.txt)?|(dataset_infos?|dataset_dict|state)\.json|([.~]|__).*", re.I)
# For each split, the names that it goes by, in order of precedence.
SPLITS = {"train": ("train",), "held_out": ("dev", "validation", "valid", "val", "eval"), "test": ("test",)}
_SPLIT_WORD = re.compile(r"(?:^|/)(train|test|dev|val|eval)", re.IGNORECASE)
_SHARD = re.compile(r"(.*?)[-_.]?(\d+)(?:-of-(\d+))?(?:-[0-9a-f]{8,})?")


@dataclass(frozen=True)
class Sources:
    train: list[Path]
    held_out: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)  # These data files in the folder belong to no split.


def find_sources(setting: str | Sequence[str]) -> Sources:
    """A folder is searched for its splits. Anything else is training data."""
    key = "dataset_name_or_path"
    if not isinstance(setting, str) or not Path(setting).expanduser().is_dir():
        return Sources(find_files(setting, key))
    folder = Path(setting).expanduser()
    files = _data_files(folder)
    splits = {split: _files_of_split(folder, files, names, key) for split, names in SPLITS.items()}
    others = [path for path in files if not any(path in found for found in splits.values())]
    if not splits["train"]:
        shards = [path for path in others if path.parent in (folder, folder / "data")]
        if len(stems := {_shard_of(path) for path in shards}) != 1 or None in stems:
            holds = f" It holds {abbreviate([path.relative_to(folder) for path in files])}: name a file or a glob."
            raise InputError(f"{key}: {setting} has no train.* file, train/ folder or shards.{holds * bool(files)}")
        splits["train"] = _checked_shards(shards, key)
    used = {path for found in splits.values() for path in found}
    return Sources(**splits, others=[path for path in _possible_data(folder, files) if path not in used])


def find_files(setting: str | Sequence[str], key: str) -> list[Path]:
    """The files of a name, a glob or a folder, or of a list of those."""
    found: list[Path] = []
    for name in [setting] if isinstance(setting, str) else setting:
        path = Path(name).expanduser()
        if path.is_dir():
            files = _checked_shards(_data_files(path), key)
            words = filter(None, (_SPLIT_WORD.search(str(file.relative_to(path))) for file in files))
            if len({word[1].lower() for word in words}) > 1:
                raise InputError(f"{key}: {name} holds several splits. Name the files, such as {path / 'train*'}.")
        elif path.exists():
            files = [path]
        else:
            files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))), key=_natural)
        if not files:
            raise InputError(
                f"{key}: {name} {'has no data file' if path.is_dir() or '*' in name else 'does not exist'}"
            )
        found += files
    resolved = [path.resolve() for path in found]
    if len(set(resolved)) < len(resolved):
        twice = next(path for path in found if resolved.count(path.resolve()) > 1)
        raise InputError(f"{key} names {twice} twice. Use num_train_epochs or a copy to repeat it.")
    return found


def _data_files(folder: Path) -> list[Path]:
    """The data files in `folder`, in its data/ as on the Hub, and in a folder for each split as in PaddleNLP."""
    names = [name for names in SPLITS.values() for name in names]
    folders = [parent / name for parent in (folder, folder / "data") for name in ("", *names)]
    return _only_data(path for place in folders if place.is_dir() for path in place.iterdir())


def _possible_data(folder: Path, files: list[Path]) -> list[Path]:
    """All files that the user may have meant as data, so that the run can name those that it doesn't use.

    They are `files`, anything else in a split's folder, and the data files in sub-folders that hold no model or run.
    """
    splits = [place for place in {path.parent for path in files} if place not in (folder, folder / "data")]
    rest = [
        path for place in splits for path in place.rglob("*") if path.is_file() and not _NOT_DATA.fullmatch(path.name)
    ]
    places = [place for place in folder.iterdir() if place.is_dir() and not _NOT_DATA.fullmatch(place.name)]
    places = [p for p in places if not any(os.path.exists(p / own) for own in ("config.json", "init", "metrics.jsonl"))]
    return sorted({*files, *rest, *_only_data(path for place in places for path in place.glob("*"))}, key=_natural)


def has_data_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*_DATA_SUFFIXES, *archives.SUFFIXES)


def _only_data(paths: Iterable[Path]) -> list[Path]:
    is_data = filter(has_data_suffix, paths)
    return sorted((path for path in is_data if path.is_file() and not _NOT_DATA.fullmatch(path.name)), key=_natural)


def _files_of_split(folder: Path, files: list[Path], names: Sequence[str], key: str) -> list[Path]:
    """The files of the split that goes by these `names`: a single file, or else shards, or else a folder's files."""
    for name in names:
        shards = [path for path in files if _shard_of(path) == name]
        single = [p for p in files if p.parent == folder and p.name.startswith(f"{name}.") and p not in shards]
        if not single and not shards:  # The format is told from the content, so any suffix will do.
            single = [path for path in sorted(folder.glob(f"{name}.*")) if path.is_file() and name in ("train", "dev")]
        if len(single) > 1 and name not in ("train", "dev"):
            return []  # Nobody asked for this split, so it is no mistake. The run names its files as unused.
        if len(single) > 1:
            raise InputError(f"{key}: {folder} holds {abbreviate([path.name for path in single])}. Name one.")
        inside = [path for path in files if path.parent != folder and name in (path.parent.name, _bare_name(path))]
        if found := single or shards or inside:
            return _checked_shards(found, key)
    return []


def missing_shards(files: Sequence[Path]) -> str | None:
    """What to say if the files' names count more shards than there are."""
    totals = {int(shard[3]) for path in files if (shard := _SHARD.fullmatch(_bare_name(path))) and shard[3]}
    is_short = len(totals) == 1 and len(files) < min(totals)
    return f"there are only {len(files)} of {min(totals)} shards like {files[0]}" if is_short else None


def _checked_shards(files: list[Path], key: str) -> list[Path]:
    """`files`, unless some shards are missing or are there in two formats."""
    if problem := missing_shards(files):
        raise InputError(f"{key}: {problem}")
    by_name: dict[tuple[Path, str], Path] = {}
    for path in files:
        if (twin := by_name.setdefault((path.parent, _bare_name(path)), path)) != path:
            raise InputError(f"{key}: {path.parent} holds both {twin.name} and {path.name}. Name the files by a glob.")
    return files


def _bare_name(path: Path) -> str:
    """The name without the suffixes of its format and its compression."""
    return Path(path.stem if path.suffix.lower() in archives.SUFFIXES else path.name).stem.lower()


def _shard_of(path: Path) -> str | None:
    shard = _SHARD.fullmatch(_bare_name(path))
    return shard[1] if shard else None


def _natural(path: Path) -> list[int | str]:
    """A sort key with which part-2 comes before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
