"""Conversations, and how OpenAI's and ShareGPT's forms of messages and tools are read."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from loraga.data.json_rows import Number
from loraga.errors import InputError

# OpenAI's form, with the arguments of tool calls as mappings. A turn that is not to be learned has "weight": 0.
Message = dict[str, Any]

MARKS = ("weight", "loss", "train", "training")  # Each of these keys says whether a turn is learned.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant")
_ROLES |= dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # These are further variables for the chat template.

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)

    @property
    def learned(self) -> list[int]:
        """The positions of the turns that are learned."""
        return [i for i, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight", 1) == 1]


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def map_texts(value: Any, change: Callable[[str], Any]) -> Any:
    """`value` with `change` applied to every string in it, at any depth."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def text_of(value: Any, column: str) -> str:
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise InputError(
            f"{column} must be text, but is {'null or missing' if value is None else f'a {type(value).__name__}'}"
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{column} holds half of a Unicode surrogate pair") from error
    return value


def structure_of(value: Any, column: str, kind: str = "a list") -> Any:
    """A list or mapping, which a table's cell holds as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{column} must be {kind}, or its JSON") from error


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
    word = str(value).strip().casefold()
    return True if word in ("1", "1.0", "true") else False if word in ("0", "0.0", "false") else None


def parse_tools(value: Any, column: str) -> list[Any]:
    """ShareGPT's form lists bare functions. Templates expect each inside OpenAI's wrapper."""
    tools = data_of(structure_of(value, column), column) or []
    tools = [structure_of(tool, column) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{column} must be a list of functions' descriptions")
    return [{"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools]


def parse_messages(entries: Any, column: str, marks: Sequence[str] = MARKS) -> list[Message]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{column} must be a list of messages")
    return [_message(entry, column, marks) for entry in entries]


def _message(raw: dict[str, Any], column: str, marks: Sequence[str]) -> Message:
    entry = {key.strip().casefold(): value for key, value in raw.items() if value is not None}
    named = entry.pop("role" if "role" in entry else "from", None)
    content = entry.pop("content" if "content" in entry else "value", None)
    speaker = str(named).strip().casefold()
    if speaker not in _ROLES:
        raise InputError(f"{column} has a message with the role {named!r}. Use system, user, assistant and tool.")
    role = _ROLES[speaker]
    if media := [key for key in _MEDIA_KEYS if entry.get(key)]:
        raise InputError(f"{column} has a message with {media[0]!r}. Multimodal rows are not supported.")

    calls = entry.pop("tool_calls", None) or entry.pop("function_call", None)
    if speaker in ("function_call", "tool_call"):
        calls, content = content, None
        if isinstance(calls, str) and calls.lstrip().startswith("<think>") and "</think>" in calls:
            entry["reasoning_content"], _, calls = calls.lstrip().removeprefix("<think>").partition("</think>")
    if role == "tool" and not isinstance(content, str | None) and not _has_parts(content):
        content = json.dumps(data_of(content, "a tool's result"), ensure_ascii=False)
    if isinstance(content, list):
        content = _joined_parts(content, column, entry)
    calls = _tool_calls(calls)
    text = text_of("" if content is None and calls else content, "a message's content")
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = calls

    for key in [key for key in marks if key in entry]:
        if (is_learned := truth_of(entry[key])) is None:
            raise InputError(f"a message's {key} must be 0 or 1, or false or true, not {entry[key]}")
        if role == "assistant" or not is_learned or key == "weight":  # What is left is reported as unread.
            del entry[key]
        if role == "assistant" and not is_learned:
            message["weight"] = 0
    for key in [key for key in REASONING_KEYS if key in entry]:
        entry[key] = text_of(entry[key], f"a message's {key}")
    return message | data_of(entry, "a message")


def _has_parts(content: Any) -> bool:
    kinds = (*_TEXT_PARTS, *_MEDIA_KEYS)
    return isinstance(content, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _joined_parts(parts: list[Any], column: str, entry: dict[str, Any]) -> str:
    """The text parts as one text. Parts with reasoning go into `entry`."""
    text = ""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _TEXT_PARTS:
            text += text_of(part.get("text"), "a message's text")
        elif kind in ("thinking", "reasoning"):
            thought = text_of(part.get(kind, part.get("text")), "a message's reasoning")
            entry["reasoning_content"] = f"{entry.get('reasoning_content', '')}{thought}"
        else:
            advice = (
                "Give tool calls in OpenAI's form." if "tool" in str(kind) else "Multimodal rows are not supported."
            )
            raise InputError(f"{column} has a message with a part that is not text ({kind!r}). {advice}")
    return text


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    listed = data_of(structure_of(value, "a tool call", "a mapping"), "a tool call") or []
    calls = []
    for call in listed if isinstance(listed, list) else [listed]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("a tool call must have a name and arguments")
        stored = next((function[key] for key in _ARGUMENT_KEYS if key in function), None)
        if stored is None and (others := sorted(set(function) - {"name", "id", "type", "index", *_ARGUMENT_KEYS})):
            raise InputError(f"a tool call has {others[0]!r}, but no arguments")
        arguments = structure_of(stored, "a tool call's arguments", "a mapping") or {}
        if not isinstance(arguments, dict):
            raise InputError("a tool call's arguments must be a mapping, or its JSON")
        body = {"name": function["name"], "arguments": data_of(arguments, "a tool call")}
        calls.append(({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": body})
    return calls
