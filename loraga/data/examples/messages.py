"""Conversations, and how the forms of messages that OpenAI, ShareGPT and other trainers use are read."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loraga.data.examples.tools import Call, parse_calls
from loraga.data.examples.values import data_of, structure_of, text_of, truth_of
from loraga.errors import InputError

# OpenAI's form, with the arguments of tool calls as mappings. It has three keys of our own:
#   "weight": 0       The turn is not learned.
#   "pieces"          Only parts of it are. It lists the turn's texts in order, each as [text, is_learned]. A last one
#                     without text stands for the tool calls.
#   "is_json": true   The tool's result was a mapping or a list, and "content" is its JSON.
Message = dict[str, Any]
Piece = list[Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MARKS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale")  # Each says whether a text is learned.
_DETAILS = ("train_detail", "training_detail")  # These hold Axolotl's ranges of characters.
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"], "assistant")
_ROLES |= dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response"], "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_STORED_PARTS = re.compile(r"""\[\s*\{\s*["']type["']:\s*["']text["'],\s*["'](text|value)["']:""")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # These are further variables for the chat template.

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return Conversation(messages, self.tools, self.options)

    @property
    def learned(self) -> list[int]:
        """The positions of the turns that are learned."""
        return [i for i, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight", 1) == 1]


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def prefill_of(message: Message) -> str:
    """The start of a turn's text that is given to the model, and not learned."""
    prefill = ""
    for text, is_learned in message.get("pieces", []):
        if is_learned or not message["content"].startswith(prefill + text):
            break
        prefill += text
    return prefill


def role_of(entry: Any) -> str | None:
    """The role of something that has a message's keys, and otherwise None."""
    if not isinstance(entry, dict) or not {"content", "value", "tool_calls"} & set(entry):
        return None
    return _ROLES.get(str(entry.get("role", entry.get("from"))).strip().casefold())


def parse_messages(entries: Any, column: str) -> list[Message]:
    if isinstance(entries, list):
        entries = [structure_of(entry, column, "a list of messages") for entry in entries]
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{column} must be a list of messages")
    return [_message(entry, column) for entry in entries]


def joined_turns(messages: list[Message]) -> list[Message]:
    """Join the assistant's consecutive messages, or each would teach the model to stop in the middle of its turn."""
    turns: list[Message] = []
    for message in messages:
        is_same_turn = turns and turns[-1]["role"] == message["role"] == "assistant"
        if is_same_turn and not ("tool_calls" in turns[-1] and message["content"].strip()):  # No text follows a call.
            turns[-1] = _joined(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _joined(first: Message, second: Message) -> Message:
    are_two_texts = first["content"][-1:].strip() and second["content"][:1].strip()
    if are_two_texts and first.get("weight", 1) == 1:  # Only a prefill may end in the middle of a word.
        first = first | {"content": first["content"] + "\n"}
    has_calls = [message for message in (first, second) if "tool_calls" in message]
    pieces = [piece for message in (first, second) for piece in _pieces_of(message) if piece[0]]
    turn = {key: value for key, value in (second | first).items() if key not in ("weight", "pieces", *REASONING_KEYS)}
    turn["content"] = first["content"] + second["content"]
    if reasoning_of(first) or reasoning_of(second):
        turn["reasoning_content"] = reasoning_of(first) + reasoning_of(second)
    if has_calls:
        turn["tool_calls"] = [call for message in has_calls for call in message["tool_calls"]]
        pieces.append(["", all(_pieces_of(message)[-1][1] for message in has_calls)])  # One mark covers all calls.
    elif not second["content"]:
        pieces.append(["", second.get("weight", 1) == 1])  # A prefill's answer may be missing.
    return turn | _marks_of(pieces)


def _pieces_of(message: Message) -> list[Piece]:
    is_learned = message.get("weight", 1) == 1
    if "pieces" in message:
        return [[text, is_own and is_learned] for text, is_own in message["pieces"]]
    return [[reasoning_of(message), is_learned], [message["content"], is_learned], ["", is_learned]]


def _marks_of(pieces: list[Piece]) -> Message:
    """The keys that tell which of a turn's `pieces` are learned."""
    if all(is_learned for _, is_learned in pieces):
        return {}
    return {"pieces": pieces} if any(is_learned for _, is_learned in pieces) else {"weight": 0}


def _message(raw: dict[str, Any], column: str) -> Message:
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
    kinds = [part.get("type") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    has_parts = any(kind in (*_TEXT_PARTS, *_MEDIA_KEYS) for kind in kinds)
    if role == "tool" and not isinstance(content, str | None) and not has_parts:
        if isinstance(content, dict | list):
            entry["is_json"] = True
        content = json.dumps(data_of(content, "a tool's result"), ensure_ascii=False)
    calls = [] if calls is None else parse_calls(calls)
    pieces: list[Piece] = []
    if role != "tool" and isinstance(content, str) and _STORED_PARTS.match(content):
        with suppress(InputError):  # Arrow can't hold both text and lists in one column, so people store their JSON.
            content = structure_of(content, column)
    if isinstance(content, list):
        content, pieces = _joined_parts(content, column, entry, calls)
    text = text_of("" if content is None and calls else content, "a message's content")
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = calls
    for key in [key for key in REASONING_KEYS if key in entry]:
        entry[key] = text_of(entry[key], f"a message's {key}")

    is_learned = _is_learned(entry)
    for key in [key for key in _MARKS if key in entry]:
        if role == "assistant" or not truth_of(entry[key]) or key == "weight":  # What is left is reported as unread.
            del entry[key]
    if not isinstance(entry.get("pieces", []), list) or not all(map(_is_piece, entry.get("pieces", []))):
        raise InputError("a message's pieces must be a list of [text, true or false]")
    if role == "assistant":
        pieces = entry.pop("pieces", pieces)  # A run's own held_out.jsonl has them.
        details = [entry.pop(key, None) for key in _DETAILS]
        if any(details):
            pieces = _detailed_pieces(text, structure_of(details[0] or details[1], "train_detail"))
        if calls and pieces and pieces[-1][0]:
            pieces.append(["", True])
        message |= _marks_of(pieces) if is_learned else {"weight": 0}
    return message | data_of(entry, "a message") if entry else message


def _is_piece(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, bool]


def _is_learned(entry: dict[str, Any]) -> bool:
    """What the marks on a message, or on one of its parts, say."""
    marks = {key: truth_of(entry[key]) for key in _MARKS if entry.get(key) is not None}
    if unclear := [key for key, is_learned in marks.items() if is_learned is None]:
        raise InputError(f"a message's {unclear[0]} must be 0 or 1, or false or true, not {entry[unclear[0]]}")
    return all(marks.values())


def _detailed_pieces(text: str, details: Any) -> list[Piece]:
    """Axolotl learns only the ranges that are marked so. Each includes its end, and -1 is the last character."""
    pieces, position = [], 0
    try:
        for detail in sorted(details, key=lambda detail: detail["begin_offset"]):
            begin, last = detail["begin_offset"], detail["end_offset"]
            end = len(text) if last == -1 else last + 1
            if not position <= begin < end:
                raise ValueError
            pieces += [[text[position:begin], False], [text[begin:end], _is_learned(detail)]]
            position = end
    except (KeyError, TypeError, ValueError) as error:
        raise InputError("train_detail must list ranges that don't overlap, by begin_offset and end_offset") from error
    return [piece for piece in [*pieces, [text[position:], False]] if piece[0]]


def _joined_parts(parts: list[Any], column: str, entry: dict[str, Any], calls: list[Call]) -> tuple[str, list[Piece]]:
    """The text parts as one text, and all parts as pieces. Reasoning goes into `entry`, and tool calls into `calls`."""
    texts: list[Piece] = []
    thoughts: list[Piece] = []
    marks_of_calls = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        keys = (kind, "text", "value", "content") if isinstance(kind, str) else ()
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if kind in _TEXT_PARTS:
            texts.append([text_of(value, "a message's text"), _is_learned(part)])
        elif kind in ("thinking", "reasoning"):
            thoughts.append([text_of(value, "a message's reasoning"), _is_learned(part)])
            entry["reasoning_content"] = f"{entry.get('reasoning_content', '')}{thoughts[-1][0]}"
        elif kind == "tool_call" and value is not None:
            calls += parse_calls(value)
            marks_of_calls.append(_is_learned(part))
        else:
            is_call = "tool" in str(kind)
            advice = "Give tool calls in OpenAI's form." if is_call else "Multimodal rows are not supported."
            raise InputError(f"{column} has a message with a part that is not text ({kind!r}). {advice}")
    pieces = [piece for piece in (*thoughts, *texts) if piece[0]]
    if marks_of_calls:
        pieces.append(["", all(marks_of_calls)])
    return "".join(text for text, _ in texts), pieces
