"""Turns the values that ranks exchange into JSON, since reading a pickle would run whatever its sender chose.

Lists and scalars are JSON's own. Everything else is an object with one key, which names its type.
"""

import base64
import json
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def encode(value: object) -> bytes:
    return json.dumps(_plain(value)).encode()


def decode(data: bytes, classes: Sequence[type]) -> Any:
    """`classes` are the only dataclasses and named tuples that may be built."""
    makers: dict[str, Callable[..., Any]] = {cls.__name__: cls for cls in classes}
    makers.update(tuple=lambda *items: items, dict=lambda *pairs: dict(pairs), ndarray=_array)

    def build(tagged: dict[str, list[Any]]) -> Any:
        ((kind, parts),) = tagged.items()
        if kind not in makers:
            raise ValueError(f"a rank sent a value of type {kind}, which this exchange doesn't take")
        return makers[kind](*parts)

    return json.loads(data, object_hook=build)


def _plain(value: object) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {"dict": [[_plain(key), _plain(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {type(value).__name__: _plain(list(value))}
    if is_dataclass(value):
        return {type(value).__name__: [_plain(getattr(value, field.name)) for field in fields(value)]}
    if isinstance(value, np.ndarray):
        return {"ndarray": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    return value.item() if isinstance(value, np.generic) else value


def _array(dtype: str, shape: list[int], content: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(content), dtype).reshape(shape)
