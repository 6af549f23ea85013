"""A base model's identity. The processes that hold its weights can compute both of these in parts.

The digest covers all weights. Each tensor gives the sum of `bits[i, j] · key(0, i) · key(1, j)` modulo 2⁶⁴, so the sums
of its parts add up to its own. The fingerprint is a hash of a fixed sample of each tensor, and identifies the base of a
record that has no digest.

Tensors are taken unfused under PaddleNLP's names, and rounded to bfloat16, so the file format, the layout and the
fusion make no difference. Stored inits and adapters hold both: any change here is a change of their format.
"""

import hashlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from loraga import console
from loraga.base.checkpoint import Checkpoint
from loraga.errors import InputError, LoRAGAError
from loraga.storage import cache_root, look_again, read_json, write_lines
from loraga.tensor_file import BFLOAT16, Shape

_TILE = 512  # A matrix is summed in squares of this side, which stay in the processor's cache.
_SMALLEST = np.array(2.0**-16, BFLOAT16).view(np.uint16)


class Digests(NamedTuple):
    rounded: str  # Records hold this one. It is the same in whatever dtype the model is stored or loaded.
    exact: str  # This one also covers each tensor's dtype and every bit of its values.


def sample_positions(shape: Shape) -> list[np.ndarray]:
    """The sampled indices along each axis: 256 of a vector, a 16 x 16 grid of a matrix."""
    count = 256 if len(shape) == 1 else 16
    return [np.arange(count) * (size - 1) // (count - 1) for size in shape]


def sample_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).astype(BFLOAT16).view(np.uint16)


def fingerprint_of_samples(samples: Mapping[str, np.ndarray]) -> str:
    state = hashlib.sha256()
    for name in sorted(samples):
        state.update(name.encode() + samples[name].astype("<u2").tobytes())
    return state.hexdigest()


def checkpoint_fingerprint(checkpoint: Checkpoint) -> str:
    positions = {name: sample_positions(entry.shape) for name, entry in checkpoint.table.items()}
    return fingerprint_of_samples({name: sample_bits(checkpoint.sample(name, at)) for name, at in positions.items()})


def rounded_bits(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bfloat16. The tiniest values count as zero, since a model in float16 has lost theirs."""
    bits = values.astype(BFLOAT16, copy=False).view(np.uint16)
    return bits * ((bits & 0x7FFF) >= _SMALLEST)


def _keys(axis: int, positions: np.ndarray) -> np.ndarray:
    """An odd pseudo-random number for each position along an axis, from the SplitMix64 generator."""
    x = (positions.astype(np.uint64) + np.uint64((axis << 40) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)) | 1


def keyed_sum(
    values: np.ndarray, positions: Sequence[np.ndarray], bits: Callable[[np.ndarray], np.ndarray] = rounded_bits
) -> int:
    """What a part of a tensor adds to that tensor's sum. `values` lie at these `positions` along each axis."""
    *leading, column_keys = (_keys(axis, along) for axis, along in enumerate(positions))
    row_keys = reduce(np.multiply.outer, leading, np.ones(1, np.uint64)).ravel()
    matrix = values.reshape(len(row_keys), len(column_keys))
    total = 0
    for row, column in product(range(0, len(row_keys), _TILE), range(0, len(column_keys), _TILE)):
        rows, columns = slice(row, row + _TILE), slice(column, column + _TILE)
        row_sums = np.einsum("ij,j->i", bits(matrix[rows, columns]), column_keys[columns])
        total += int(row_sums @ row_keys[rows])
    return total % 2**64


def digest_of_sums(sums: Mapping[str, int]) -> str:
    text = "".join(f"{name} {sums[name] % 2**64:016x}\n" for name in sorted(sums))
    return hashlib.sha256(text.encode()).hexdigest()


def checkpoint_digests(checkpoint: Checkpoint, fingerprint: str, *, hide_progress: bool = False) -> Digests:
    """The digests of a model's files. They are read only once, for as long as they stay untouched.

    Any write to a file moves its ctime, which no program can set back, and another file has another inode.
    """
    files = [
        (str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path, status in checkpoint.statuses.items()
    ]
    key = hashlib.sha256(json.dumps([fingerprint, checkpoint.architecture.config, files]).encode()).hexdigest()[:24]
    path = cache_root() / "digests" / f"{key}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # Where the cache can't be written, each process computes the digests for itself.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        look_again(path)  # Another host may have written it while this one waited for the lock.
        with suppress(InputError, TypeError):  # It is not there yet, or is damaged.
            return Digests(**read_json(path))
        # A second write within one tick of the file system's clock leaves ctime as it is, so reading starts after that.
        ctime_ns = max(status.st_ctime_ns for status in checkpoint.statuses.values())
        tick = 0.02 if ctime_ns % 10**9 else 2.0
        time.sleep(np.clip(ctime_ns / 1e9 + tick - time.time(), 0, tick))
        digests = _compute(checkpoint, hide_progress)
        with suppress(LoRAGAError):
            write_lines(path, [json.dumps(digests._asdict())])
        return digests


def _compute(checkpoint: Checkpoint, hide_progress: bool) -> Digests:
    rounded, exact = dict.fromkeys(checkpoint.table, 0), dict.fromkeys(checkpoint.table, 0)
    with console.progress("Identifying the model", len(checkpoint.table), "tensor", hidden=hide_progress) as bar:
        for name, entry in checkpoint.table.items():
            checkpoint.verify(name)
            for columns, values in checkpoint.stored_columns(name, _TILE):
                positions = [*map(np.arange, entry.shape[:-1]), columns]
                rounded[name] += keyed_sum(values, positions)
                exact[name] += keyed_sum(values, positions, lambda tile: tile.view(f"u{tile.itemsize}"))
            bar.update()
    exact = {f"{name} {checkpoint.stored_form(name)}": total for name, total in exact.items()}
    return Digests(digest_of_sums(rounded), digest_of_sums(rounded | exact))
