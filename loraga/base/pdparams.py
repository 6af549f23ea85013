"""Reads the `.pdparams` files that `paddle.save` writes, without running any code from them.

They are pickles, and a pickle may call any function that it names. Here it gets a stand-in for each name that a dict
of arrays needs, and any other name is refused. NumPy's own constructors are not handed out either, since they trust
the state that a pickle gives them, which can describe pointers.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from loraga.errors import InputError
from loraga.tensor_file import BFLOAT16

# Under pickle protocols 2 and 3, Paddle cuts a tensor of over 1 GB into pieces, and lists them under this key.
_PIECES = "UnpackBigParamInfor@@"


class _NotAnArrayError(Exception):
    """The message says what the file holds instead."""


class _Dtype:
    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = BFLOAT16 if code == "u2" else np.dtype(code)  # Paddle stores bfloat16 as its bits.
        if self.dtype != BFLOAT16 and self.dtype.kind not in "biuf":
            raise _NotAnArrayError(f"an array of {self.dtype.name}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] == ">":
            raise _NotAnArrayError("a big-endian array")


class _Array:
    def __init__(self, *placeholders: object) -> None:
        """A pickle first makes an empty array, and then gives it its state."""

    def __setstate__(self, state: tuple[int, tuple[int, ...], _Dtype, bool, bytes]) -> None:
        _, shape, dtype, is_column_major, data = state
        self.values = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if is_column_major else "C")


def _array_from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", data))
    return array


def _dense_tensor(expression: str, variables: dict[str, _Array]) -> _Array:
    """Paddle pickles a `DenseTensor` as the call `eval("data", {"data": array})`."""
    if expression != "data":
        raise _NotAnArrayError("a call of eval")
    return variables["data"]


_STAND_INS = {
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": tuple,
    "builtins.eval": _dense_tensor,
    "builtins.bytes": lambda: b"",  # Protocol 2 writes empty bytes as this call, and all others as Latin-1 text.
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "ml_dtypes.bfloat16": "bfloat16",
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype).item(),
    "numpy.core.numeric._frombuffer": _array_from_buffer,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Protocol 2 and NumPy 2 have other names for these modules.
        known_as = f"{module}.{name}".replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core.")
        if known_as not in _STAND_INS:
            raise _NotAnArrayError(f"a reference to {module}.{name}")
        return _STAND_INS[known_as]


def read_pdparams(*paths: Path) -> dict[str, np.ndarray]:
    """The tensors of these files by name, as read-only arrays. A pickle can only be read whole."""
    tensors: dict[str, np.ndarray] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                tensors |= _arrays(_ArrayUnpickler(file).load())
        except _NotAnArrayError as error:
            raise InputError(
                f"{path} holds {error}. Only plain arrays are read from a .pdparams file, since anything else could "
                "run code. If you trust the file, load it with Paddle and save its tensors as safetensors."
            ) from error
        except MemoryError:
            raise
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise InputError(f"{path} is missing, truncated or damaged. Restore it.") from error
    return tensors


def _arrays(loaded: dict[str, Any]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, value in loaded.items():
        if isinstance(value, tuple) and len(value) == 2:  # This is a tensor with the name of its parameter.
            value = value[1]
        if isinstance(value, _Array):
            arrays[name] = value.values
    for name, entry in loaded.get(_PIECES, {}).items():
        pieces = [arrays.pop(piece) for piece in entry["slices"]]
        arrays[name] = np.concatenate(pieces).reshape(entry["OriginShape"])
    return arrays
