"""Recognizes what a record holds: a conversation, or tokens."""

from dataclasses import dataclass
from typing import Any

from loraga.data.readers import Record
from loraga.errors import InputError

IGNORE = -100

# Either {"messages": [{"role": ..., "content": ...}, ...]} or {"input_ids": [...], "labels": [...]}.
Example = dict[str, list[Any]]


@dataclass(frozen=True)
class Fields:
    """The columns that the user named."""

    src: str | None = None
    tgt: str | None = None


def parse_record(record: Record, fields: Fields, vocab_size: int) -> Example:
    if "input_ids" in record and not (fields.src or fields.tgt):
        return _tokens(record, vocab_size)
    messages = []
    for role, key in (("user", fields.src or "src"), ("assistant", fields.tgt or "tgt")):
        if key not in record:
            raise InputError(f"no column {key!r} among {', '.join(record)}. Set src_field and tgt_field.")
        if not isinstance(record[key], str):
            raise InputError(f"{key} must be text")
        messages.append({"role": role, "content": record[key]})
    return {"messages": messages}


def _tokens(record: Record, vocab_size: int) -> Example:
    ids, labels = record["input_ids"], record.get("labels")
    if not isinstance(ids, list) or not isinstance(labels, list) or len(ids) != len(labels):
        raise InputError("input_ids and labels must be lists of the same length")
    for key, values in (("input_ids", ids), ("labels", labels)):
        for value in values:
            if type(value) is not int or not (
                0 <= value < vocab_size or (value == IGNORE and key == "labels")
            ):
                raise InputError(
                    f"{key} holds {value!r}, but the model's token ids are 0 to {vocab_size - 1}"
                )
    mask = record.get("attention_mask")
    if isinstance(mask, list) and not all(mask):
        if len(mask) != len(ids) or any(
            label != IGNORE for label, on in zip(labels, mask, strict=True) if not on
        ):
            raise InputError(f"attention_mask must be as long as input_ids, with label {IGNORE} at every 0")
        ids, labels = (
            [value for value, on in zip(values, mask, strict=True) if on] for values in (ids, labels)
        )
    return {"input_ids": ids, "labels": labels}
