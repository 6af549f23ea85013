"""Reads one value of a row as text, as a structure or as a mark."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from loraga.data.files.json_rows import Number
from loraga.errors import InputError

_TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_PART = 2**16
_WHOLE_WORDS = re.compile(rf".{{1,{_PART}}}\S*", re.DOTALL)


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """`value` with `change` applied to every string in it, at any depth."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    return [map_texts(item, change) for item in value] if isinstance(value, list) else value


def folded(text: str, gap: str) -> str:
    """`text` without case, and with `gap` for the white space between its words."""
    if len(text) <= _PART:
        return gap.join(text.casefold().split())
    # A list of all words would take ten times the memory of the text.
    return gap.join(filter(None, (gap.join(part[0].casefold().split()) for part in _WHOLE_WORDS.finditer(text))))


def text_of(value: Any, column: str) -> str:
    if isinstance(value, (int, float)):
        return json.dumps(value)
    if not isinstance(value, str):
        found = "null or missing" if value is None else f"a {type(value).__name__}"
        raise InputError(f"{column} must be text, but is {found}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{column} holds half of a Unicode surrogate pair") from error
    return value


def structure_of(value: Any, column: str, kind: str = "a list") -> Any:
    """A list or mapping, which a table's cell holds as JSON or, if pandas wrote it, as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return json.loads(json.dumps(ast.literal_eval(value.strip())))  # Tuples become lists.
        raise InputError(f"{column} must be {kind}, or its JSON") from error


def mapping_in(value: Any) -> dict[str, Any]:
    """The mapping that a value is or spells, or else an empty one."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(InputError):
            value = structure_of(value, "")
    return value if isinstance(value, dict) else {}


def data_of(value: Any, column: str) -> Any:
    """A structure that goes to the chat template as it is. Its numbers are numbers, not text."""
    try:
        value = map_texts(value, lambda text: float(text) if isinstance(text, Number) else text)
        text_of(json.dumps(value, ensure_ascii=False), column)
    except (TypeError, RecursionError) as error:
        raise InputError(f"{column} holds what JSON can't, or is nested too deeply") from error
    return value


def truth_of(value: Any) -> bool | None:
    """What a mark says, or None if it is no mark."""
    return _TRUTHS.get(str(value).strip().casefold())
