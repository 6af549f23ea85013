"""Gets a data set of the Hugging Face Hub through `datasets`, as Parquet files in the cache."""

import os
from pathlib import Path
from typing import Any

from loraga.base.hub import is_hub_id
from loraga.data.files.sources import SPLITS, Sources, has_data_suffix
from loraga.errors import InputError
from loraga.storage import cache_root, writing


def names_hub_data(name: str) -> bool:
    """Whether it has the form `owner/name`, and can't be meant as a path."""
    path = Path(name)
    is_path = path.exists() or path.parent.is_dir() or has_data_suffix(path)
    return len(path.parts) == 2 and not is_path and is_hub_id(name)


def hub_sources(name: str, subset: str | None, split: str | None, eval_split: str | None) -> Sources:
    """A split may be anything that `datasets` takes, such as `train[:1000]`."""
    from datasets.load import load_dataset  # PaddleNLP replaces `datasets.load_dataset` by one that asks its own hosts.

    try:
        splits: Any = load_dataset(name, subset)
        asked = [load_dataset(name, subset, split=own) if own else None for own in (split, eval_split)]
    except Exception as error:  # The library, its readers and the network fail in many ways.
        raise InputError(
            f"dataset_name_or_path: {name} does not exist here, or can't be loaded as a Hub data set: {error}"
        ) from error
    if split is None and "train" not in splits:
        raise InputError(f"{name} has no split called train. Set dataset_split to one of {', '.join(splits)}.")

    def files(kind: str, own: Any = None) -> list[Path]:
        """A split that was only found by its name is never the one that is trained on."""
        known = [key for key in SPLITS[kind] if key in splits and (kind == "train" or key not in (split or ""))]
        rows = own if own is not None else splits[known[0]] if known else None
        return [] if rows is None else [_as_parquet(rows, name, kind)]

    return Sources(files("train", asked[0]), files("held_out", asked[1]), files("test"))


def _as_parquet(rows: Any, name: str, kind: str) -> Path:
    """Class labels are stored as numbers, and their names are what a model should write."""
    import datasets

    path = cache_root() / "data" / f"{Path(name).name}-{rows._fingerprint}" / f"{kind}.parquet"
    if not path.exists():
        for column, feature in list(rows.features.items()):
            if isinstance(feature, datasets.ClassLabel):
                names = [
                    feature.int2str(number) if number is not None and number >= 0 else None for number in rows[column]
                ]
                rows = rows.remove_columns(column).add_column(column, names)
        draft = path.with_suffix(f".{os.getpid()}.partial")  # Each rank may be here.
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            rows.to_parquet(draft)
            draft.replace(path)
    return path
