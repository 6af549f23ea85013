"""Keeps what is in `output_dir` until its replacement is complete, and the user's own files for good.

A run that overwrites earlier results works in `replacement-N/`. Its results take their place when it has finished.
"""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from loraga import console
from loraga.adapter.files import RECORD
from loraga.errors import InputError
from loraga.job.data import HELD_OUT
from loraga.job.earlier import REPLACEMENT_MARK, numbered_checkpoints, replacements
from loraga.storage import hidden_beside, remove_folder, writing
from trainer.metrics import METRICS, is_training_log

PREDICTIONS = "predictions.jsonl"
_TRAINING_FILES = (METRICS, HELD_OUT, "loss.png", "reward.png")


def refuse_users_files(output_dir: Path, names: Collection[str]) -> None:
    """Check that the run may write these files. Where no run has written yet, any that exist are the user's."""
    log = output_dir / METRICS
    has_results = bool(numbered_checkpoints(output_dir)) or (output_dir / "adapter" / RECORD).exists()
    if has_results or (log.is_file() and is_training_log(log)):
        return  # Whatever is then in the way is set aside.
    if found := [name for name in names if (output_dir / name).exists()]:
        raise InputError(
            f"this run would replace {' and '.join(found)} in {output_dir}, which no run of loraga wrote. "
            "Use a new output_dir, move what is yours away, or set overwrite_output_dir."
        )


def set_aside(path: Path) -> None:
    """Rename what is at `path`, such as the adapter of a run that was extended, to a name that is still free."""
    if path.exists():
        names = (path.with_name(f"{path.stem}.earlier-{number}{path.suffix}") for number in count(1))
        with writing(path):
            kept = path.rename(next(name for name in names if not name.exists()))
        console.say(f"The earlier {path.name}{'/' * kept.is_dir()} is now {kept}.")


@contextmanager
def new_version(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a draft that then becomes `path`. Without `overwrite`, an earlier file that differs is set aside."""
    draft = hidden_beside(path, "partial")
    try:
        yield draft
        with writing(path):
            if not overwrite and path.exists() and not filecmp.cmp(path, draft, shallow=False):
                set_aside(path)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def folder_for_overwriting(output_dir: Path) -> Path:
    """Where a run that starts afresh can work without touching any result, finished or not."""
    if not _has_weights(output_dir) and not any((output_dir / name).exists() for name in _TRAINING_FILES):
        return output_dir
    unused = [folder for folder in replacements(output_dir).values() if not _has_weights(folder)]
    names = (output_dir / f"replacement-{number}" for number in count(1))
    return next(name for name in names if name in unused or not name.exists())


def _has_weights(folder: Path) -> bool:
    return bool(numbered_checkpoints(folder)) or (folder / "adapter").exists()


def start_replacement(folder: Path) -> None:
    with writing(folder):
        folder.mkdir(exist_ok=True)
        (folder / REPLACEMENT_MARK).touch()
        for name in _TRAINING_FILES:  # A run that failed before its first checkpoint may have left them.
            (folder / name).unlink(missing_ok=True)


def finish_replacement(folder: Path, *, keep_until: int) -> None:
    """Move the results in `folder` up into `output_dir`, and remove its checkpoints after step `keep_until`.

    The new checkpoints move last. So if this is interrupted, the same command resumes from them and does it again.
    """
    output_dir, checkpoints = folder.parent, list(numbered_checkpoints(folder).values())
    others = [path for path in sorted(folder.iterdir()) if path not in checkpoints and not path.name.startswith(".")]
    with writing(output_dir):
        for path in others:
            if path.is_dir():
                remove_folder(output_dir / path.name)
            if path.name == METRICS:  # Resuming needs it too, so it is copied.
                with new_version(output_dir / METRICS, overwrite=True) as draft:
                    shutil.copyfile(path, draft)
            else:
                os.replace(path, output_dir / path.name)
        for step, checkpoint in numbered_checkpoints(output_dir).items():
            if step > keep_until:
                remove_folder(checkpoint)
        for path in checkpoints:
            set_aside(output_dir / path.name)  # This can only be a folder that no run of ours completed.
            path.rename(output_dir / path.name)
