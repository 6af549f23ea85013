"""Turns a record of any format into a conversation, or into tokens."""

import json
from typing import Any

from loraga.data.columns import Fields
from loraga.data.readers import Record
from loraga.errors import InputError

IGNORE = -100

# Either {"messages": [...]} or {"input_ids": [...], "labels": [...]}.
Example = dict[str, list[Any]]
# "role" and "content". An assistant's turn that is not to be learned also has "weight": 0.
Message = dict[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant")


def parse_record(record: Record, fields: Fields, vocab_size: int) -> Example:
    columns = fields.roles(list(record))
    values = {role: record[name] for role, name in columns.items()}
    if "input_ids" in values:
        return _tokens({role: _structure(value, role) for role, value in values.items()}, vocab_size)
    if _structure(values.get("tools"), "tools"):
        raise InputError("rows with tools are not supported")

    if "messages" in values:
        messages = _messages(_structure(values["messages"], columns["messages"]), columns["messages"])
    else:
        messages = _history(_structure(values.get("history"), "history")) + _rounds(values, columns)
    context = values.get("context")  # where PaddleNLP's rows keep a system prompt
    system = values.get("system") or (context.get("system") if isinstance(context, dict) else None)
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": _text(system, "system")})
    return {"messages": messages}


def has_empty_turn(example: Example, role: str) -> bool:
    return any(m["role"] == role and not m["content"].strip() for m in example.get("messages", []))


def _text(value: Any, column: str) -> str:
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


def _structure(value: Any, column: str) -> Any:
    """A list, which a table's cell holds as JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{column} must be a list, or its JSON") from error


def _rounds(values: dict[str, Any], columns: dict[str, str]) -> list[Message]:
    src, tgt = values["src"], values.get("tgt", "")
    columns = {"tgt": "the answer"} | columns
    if isinstance(src, list) and src and isinstance(src[0], dict):  # a prompt and a completion of messages
        prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in _messages(src, columns["src"])]
        return prompt + _messages(
            tgt if isinstance(tgt, list) else [{"role": "assistant", "content": tgt}], columns["tgt"]
        )
    prompts, answers = (value if isinstance(value, list) else [value] for value in (src, tgt))
    if len(prompts) != len(answers):
        raise InputError(f"{columns['src']} has {len(prompts)} turns and {columns['tgt']} has {len(answers)}")
    messages = []
    for prompt, answer in zip(prompts, answers, strict=True):
        messages += [
            {"role": "user", "content": _text(prompt, columns["src"])},
            {"role": "assistant", "content": _text(answer, columns["tgt"])},
        ]
    for role in ("input", "passage"):
        if messages and values.get(role) is not None and (more := _text(values[role], columns[role])).strip():
            messages[-2]["content"] += f"\n{more}"
    return messages


def _history(history: Any) -> list[Message]:
    pairs = history or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("history must be a list of [prompt, answer] pairs")
    turns = {"src": [pair[0] for pair in pairs], "tgt": [pair[1] for pair in pairs]}
    return _rounds(turns, dict.fromkeys(turns, "history"))


def _messages(entries: Any, column: str) -> list[Message]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{column} must be a list of messages")
    messages = []
    for raw in entries:
        entry = {key.strip().casefold(): value for key, value in raw.items() if value is not None}
        role, content = entry.get("role", entry.get("from")), entry.get("content", entry.get("value"))
        if entry.get("tool_calls") or entry.get("function_call"):
            raise InputError("messages with tool calls are not supported")
        if str(role).strip().casefold() not in _ROLES:
            raise InputError(f"{column} has a message with the role {role!r}. Use system, user and assistant.")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
                raise InputError(f"{column} has a message with a part that is not text")
            content = "".join(_text(part.get("text"), "a message's text") for part in content)
        message: Message = {
            "role": _ROLES[str(role).strip().casefold()],
            "content": _text(content, "a message's content"),
        }
        weight = _text(entry.get("weight", 1), "weight")
        if weight not in ("0", "0.0", "1", "1.0"):
            raise InputError(f"a message's weight must be 0 or 1, not {weight}")
        messages.append(message if float(weight) else message | {"weight": 0})
    return messages


def _tokens(values: dict[str, Any], vocab_size: int) -> Example:
    ids, labels, mask = values["input_ids"], values["labels"], values.get("attention_mask")
    if not isinstance(ids, list) or not isinstance(labels, list) or len(ids) != len(labels):
        raise InputError("input_ids and labels must be lists of the same length")
    for key, tokens in (("input_ids", ids), ("labels", labels)):
        for token in tokens:
            if type(token) is not int or not (0 <= token < vocab_size or (token == IGNORE and key == "labels")):
                raise InputError(f"{key} holds {token!r}, but the model's token ids are 0 to {vocab_size - 1}")
    if isinstance(mask, list) and not all(mask):
        if len(mask) != len(ids) or any(label != IGNORE for label, on in zip(labels, mask, strict=True) if not on):
            raise InputError(f"attention_mask must be as long as input_ids, with label {IGNORE} at every 0")
        ids, labels = ([token for token, on in zip(tokens, mask, strict=True) if on] for tokens in (ids, labels))
    return {"input_ids": ids, "labels": labels}
