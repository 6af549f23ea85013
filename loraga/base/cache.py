"""Converts a model once into the tensors of its table, in a folder that is always safe to delete."""

import hashlib
import json
from pathlib import Path

import numpy as np
from filelock import FileLock

from loraga import console
from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError
from loraga.storage import cache_root, look_again, staged_folder, writing
from loraga.tensor_file import TensorFiles, stream_tensors


def converted(source: Checkpoint, fingerprint: str, *, hide_progress: bool = False) -> Checkpoint:
    """`source` as PaddleNLP safetensors, from which each rank maps just its own slices."""
    if not source.is_hugging_face and isinstance(source.in_files, TensorFiles):
        return source
    # The fingerprint only samples the weights, so the files' sizes and times are part of the key.
    stamps = [(path.stat().st_size, path.stat().st_mtime_ns) for path in source.files]
    key = hashlib.sha256(json.dumps([fingerprint, stamps]).encode()).hexdigest()[:24]
    folder = cache_root() / "models" / key
    with writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            look_again(folder)  # Another host may have made it while this one waited for the lock.
            try:
                return Checkpoint(folder, source.architecture)
            except InputError:  # It is not there yet, or was partly deleted.
                _convert(source, folder, hide_progress)
                return Checkpoint(folder, source.architecture)


def _convert(source: Checkpoint, folder: Path, hide_progress: bool) -> None:
    contents = {name: (entry.shape, source.dtype(name)) for name, entry in source.table.items()}
    with (
        staged_folder(folder) as staging,
        console.progress("Converting the model", len(contents), "tensor", hidden=hide_progress) as bar,
    ):

        def produce(name: str) -> np.ndarray:
            bar.update()
            source.verify(name)
            return source.read(name)

        stream_tensors(staging / "model.safetensors", contents, produce)
