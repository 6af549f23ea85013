"""Tells whether a model's text makes the same tool calls as a reference, in whatever form the template has."""

import json
import re
from typing import Any

from loraga.rewards import final_part


def makes_same_calls(prediction: str, calls: str) -> bool:
    """`calls` are the right ones, as the template writes them.

    Their names and arguments must agree. Text before the first call, white space between its parts, the order of a
    mapping's keys and the calls' ids make no difference. Nor does the order of calls whose JSON holds their names.
    """
    text, opening = final_part(prediction), re.split(r"[\s{]", calls, maxsplit=1)[0] or "{"
    if opening not in text:
        return False
    frames, found = _taken_apart(text[text.index(opening) :])
    right_frames, wanted = _taken_apart(calls)
    are_whole_calls = all("name" in call and ("arguments" in call or "parameters" in call) for call in wanted)

    def spelled(mappings: list[dict[str, Any]]) -> list[str]:
        """They are compared as JSON, since in Python true equals 1."""
        if not are_whole_calls:
            return [json.dumps(mapping, sort_keys=True) for mapping in mappings]
        return sorted(json.dumps(call | {"id": None}, sort_keys=True) for call in mappings)

    return frames == right_frames and spelled(found) == spelled(wanted)


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _taken_apart(text: str) -> tuple[list[str], list[dict[str, Any]]]:
    """The JSON objects in `text`, and the text around them."""
    frames, mappings, position, decoder = [], [], 0, json.JSONDecoder(parse_float=_number)
    for brace in re.finditer("{", text):
        if brace.start() >= position:
            try:
                mapping, end = decoder.raw_decode(text, brace.start())
            except (ValueError, RecursionError):
                continue
            frames.append(text[position : brace.start()])
            mappings.append(mapping)
            position = end
    # Only white space between two words counts, since it may be inside an argument that is not JSON.
    return [re.sub(r"\B\s+|\s+\B", "", frame).strip() for frame in (*frames, text[position:])], mappings
