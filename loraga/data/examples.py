"""Turns a record of any format into a conversation, a text or tokens."""

from collections.abc import Sequence
from typing import Any

from loraga.data.columns import Fields, is_blank
from loraga.data.messages import (
    MARKS,
    Conversation,
    Message,
    data_of,
    parse_messages,
    parse_tools,
    structure_of,
    text_of,
    truth_of,
)
from loraga.data.readers import Record
from loraga.errors import InputError

IGNORE = -100

# It has "messages" and perhaps "tools" and "chat_template_kwargs", or "text", or "input_ids" and "labels".
Example = dict[str, Any]


def parse_record(record: Record, fields: Fields, vocab_size: int, *, earlier_rules: bool = False) -> Example:
    """With `earlier_rules`, the record is read as the first release read it.

    That release knew `weight` as the only way to keep a turn from being learned, and took a cell's JSON for text.
    """
    marks = ("weight",) if earlier_rules else MARKS
    columns = fields.roles(list(record))
    values = {role: record[name] for role, name in columns.items()}
    if not fields.needs_answer and values.get("tgt", "") is None:
        del values["tgt"]
    if "input_ids" in values:
        return _tokens({role: structure_of(value, role) for role, value in values.items()}, vocab_size)
    if "text" in values:
        return {"text": text_of(values["text"], columns["text"])}

    if "messages" in values:
        messages = parse_messages(structure_of(values["messages"], columns["messages"]), columns["messages"], marks)
    else:
        messages = _history(structure_of(values.get("history"), "history"))
        if earlier_rules:
            messages += _rounds(values, columns, marks)
        else:
            messages += _rounds(_with_parsed_cells(values), columns, marks, _turn_marks(values))
    context = values.get("context")  # PaddleNLP's rows keep a system prompt there.
    system = values.get("system") or (context.get("system") if isinstance(context, dict) else None)
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": text_of(system, "system")})
    tools = [tool for key in ("tools", "functions") if key in values for tool in parse_tools(values[key], key)]
    options = data_of(structure_of(values.get("options"), "chat_template_kwargs", "a mapping"), "chat_template_kwargs")
    if not isinstance(options or {}, dict):
        raise InputError("chat_template_kwargs must be a mapping, or its JSON")
    more = {"tools": tools, "chat_template_kwargs": options}
    return {"messages": messages} | {key: value for key, value in more.items() if value}


def unused_values(record: Record, fields: Fields, example: Example) -> list[str]:
    """What to say about columns that have a role, but whose value in this row has no place."""
    columns, notes = fields.roles(list(record)), []
    values = {role: record[name] for role, name in columns.items() if not is_blank(record[name])}
    said = [message["content"] for message in example.get("messages", []) if message["role"] == "system"]
    if "system" in values and text_of(values["system"], "system") not in said:
        notes.append(f"the column {columns['system']!r} is not read where a row has a system message of its own")
    if "context" in values and (not isinstance(values["context"], dict) or set(values["context"]) != {"system"}):
        notes.append(f"the column {columns['context']!r} is not part of the prompt, except for a 'system' inside it")
    if "marks" in values and _turn_marks(values) is None:
        notes.append(f"the column {columns['marks']!r} is not read")
    return notes


def conversation_of(example: Example) -> Conversation:
    return Conversation(example["messages"], example.get("tools"), example.get("chat_template_kwargs", {}))


def has_empty_turn(example: Example, role: str) -> bool:
    turns = [message for message in example.get("messages", []) if message["role"] == role]
    return any(not message["content"].strip() and "tool_calls" not in message for message in turns)


def _turn_marks(values: dict[str, Any]) -> list[bool] | None:
    """ERNIE's `label` has a 0 or 1 for each round. A single number, or a list beside one prompt, may be classes."""
    value = values.get("marks")
    if isinstance(value, list) and len(value) > 1 and not isinstance(values.get("src"), list):
        return None
    is_truth = isinstance(value, bool) or (isinstance(value, str) and value.strip().isalpha())
    marks = [truth_of(mark) for mark in (value if isinstance(value, list) else [value] if is_truth else [None])]
    return None if None in marks or not marks else [bool(mark) for mark in marks]


def _rounds(
    values: dict[str, Any], columns: dict[str, str], marks: Sequence[str] = (), learned: list[bool] | None = None
) -> list[Message]:
    """The messages of a row that has prompts and answers. Both `values` and `columns` are keyed by role.

    `marks` are the keys by which a message can say that it is not to be learned. `learned` says the same for each
    answer that is given as text. By default, all answers are learned.
    """
    src, tgt = values["src"], values.get("tgt", "")
    columns = {"tgt": "the answer"} | columns
    tgt = [tgt] if isinstance(tgt, dict) and {"role", "from"} & set(tgt) else tgt
    if any(isinstance(value, list) and value and isinstance(value[0], dict) for value in (src, tgt)):
        prompt, completion = (
            parse_messages(
                value if isinstance(value, list) else [{"role": role, "content": value}], columns[key], marks
            )
            for value, role, key in ((src, "user", "src"), (tgt, "assistant", "tgt"))
        )
        if completion[: len(prompt)] == prompt:  # Preference data repeats the prompt in each of its answers.
            completion = completion[len(prompt) :]
        return [
            message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt
        ] + completion
    prompts, answers = (value if isinstance(value, list) else [value] for value in (src, tgt))
    if "tgt" not in values:
        answers *= len(prompts)
    if len(prompts) != len(answers):
        raise InputError(f"{columns['src']} has {len(prompts)} turns and {columns['tgt']} has {len(answers)}")
    learned = learned or [True] * len(answers)
    if len(learned) != len(answers):
        raise InputError(f"{columns['marks']} must have a 0 or 1 for each of the {len(answers)} turns")
    messages: list[Message] = []
    for prompt, answer, is_learned in zip(prompts, answers, learned, strict=True):
        messages += [
            {"role": "user", "content": text_of(prompt, columns["src"])},
            {"role": "assistant", "content": text_of(answer, columns["tgt"]), **({} if is_learned else {"weight": 0})},
        ]
    for role in ("input", "passage"):
        if messages and values.get(role) is not None and (more := text_of(values[role], columns[role])).strip():
            messages[-2]["content"] += f"\n{more}"
    return messages


def _with_parsed_cells(values: dict[str, Any]) -> dict[str, Any]:
    """A table holds lists of messages as JSON. They are parsed if both the prompt and the answer are such lists."""
    parsed = {role: _messages_in(values.get(role)) for role in ("src", "tgt")}
    return values | parsed if all(parsed.values()) else values


def _messages_in(cell: Any) -> list[Any] | None:
    if not isinstance(cell, str) or not cell.startswith("["):
        return None
    try:
        value = structure_of(cell, "")
    except InputError:
        return None
    return value if all(isinstance(entry, dict) and {"role", "content"} <= set(entry) for entry in value) else None


def _history(history: Any) -> list[Message]:
    pairs = history or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InputError("history must be a list of [prompt, answer] pairs")
    turns = {"src": [pair[0] for pair in pairs], "tgt": [pair[1] for pair in pairs]}
    return _rounds(turns, dict.fromkeys(turns, "history"))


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
