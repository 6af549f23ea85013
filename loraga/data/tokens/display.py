"""A row as the text that the model reads, with the learned part told apart."""

from itertools import groupby

from loraga.data.batches.rows import IGNORE, Row
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.errors import InputError


def pieces_of(row: Row, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Each run of tokens as text, and whether it is learned. Without a tokenizer, the text lists the ids."""
    has_labels = row.labels[-1] != IGNORE
    ids = [*row.input_ids.tolist(), *row.labels[-1:].tolist() * int(has_labels)]
    learned = [False, *(row.labels != IGNORE).tolist()]
    pieces, start = [], 0
    for is_learned, run in groupby(learned[: len(ids)]):
        end = start + len(list(run))
        pieces.append((_text(ids[max(start - 8, 0) : start], ids[start:end], tokenizer), is_learned))
        start = end
    return pieces


def _text(before: list[int], ids: list[int], tokenizer: Tokenizer) -> str:
    """The text of `ids`. They are decoded after those `before` them, since alone they could lose a leading space."""
    try:
        start, joined = tokenizer.decode(before), tokenizer.decode(before + ids)
    except InputError:
        return "".join(f"{token} " for token in ids)
    return joined[len(start) :] if joined.startswith(start) else tokenizer.decode(ids)
