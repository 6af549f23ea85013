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
    (frames, found), (right_frames, wanted) = _taken_apart(text[text.index(opening) :]), _taken_apart(calls)
    if all(_is_whole_call(mapping) for mapping in wanted):
        found, wanted = (sorted(map(_without_id, side), key=_in_order) for side in (found, wanted))
    return frames == right_frames and _in_order(found) == _in_order(wanted)  # As values, true would equal 1.


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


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


def _is_whole_call(mapping: dict[str, Any]) -> bool:
    return "name" in mapping and ("arguments" in mapping or "parameters" in mapping)


def _without_id(call: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in call.items() if key != "id"}


def _in_order(value: object) -> str:
    return json.dumps(value, sort_keys=True)
