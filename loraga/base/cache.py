"""Converts a model once into PaddleNLP's names and layout, in a cache folder that is always safe to delete."""

import hashlib
import json
from pathlib import Path

import numpy as np
from filelock import FileLock

from loraga import console
from loraga.base.checkpoint import Checkpoint
from loraga.base.identity import checkpoint_digests
from loraga.base.packed import CachedWeight
from loraga.errors import InputError
from loraga.storage import cache_root, look_again, staged_folder, writing
from loraga.tensor_file import Shape, TensorFiles, stream_tensors


def converted(source: Checkpoint, fingerprint: str, *, hide_progress: bool = False) -> Checkpoint:
    """`source` as PaddleNLP safetensors, from which each rank maps just its own slices.

    Its quantized weights are stored packed, so that only the first run spends time on quantizing them.
    """
    if not source.is_hugging_face and not source.schemes and isinstance(source.in_files, TensorFiles):
        return source
    digest = checkpoint_digests(source, fingerprint, hide_progress=hide_progress).exact
    quantization = [str(source.quantization)] if source.schemes else []
    key = hashlib.sha256(json.dumps([digest, *quantization]).encode()).hexdigest()[:24]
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
    contents: dict[str, tuple[Shape, np.dtype]] = {}
    packed = {}
    for name, entry in source.table.items():
        if scheme := source.schemes.get(name):
            inputs, outputs = entry.shape
            stored_name = CachedWeight.stored_name(name, scheme, inputs)
            packed[stored_name] = name
            contents[stored_name] = ((outputs, scheme.row_bytes(inputs, inputs)), np.dtype("uint8"))
        else:
            contents[name] = (entry.shape, source.dtype(name))
    with (
        staged_folder(folder) as staging,
        console.progress("Converting the model", len(contents), "tensor", hidden=hide_progress) as bar,
    ):

        def produce(name: str) -> np.ndarray:
            bar.update()
            source.verify(packed.get(name, name))
            return CachedWeight.stored_bytes(source.read_packed(packed[name])) if name in packed else source.read(name)

        stream_tensors(staging / "model.safetensors", contents, produce)
