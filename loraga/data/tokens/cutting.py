"""Two ways to get the tokens of a whole text from its parts: words save time, and windows save memory."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers

from loraga.data.tokens.vocabularies import KIMI_WORDS, QWEN_WORDS, any_of

_WINDOW = 2**16  # The library takes about 160 bytes for each character that it is given at once.
_OVERLAP = 2**12
_WORD_GAP = re.compile(r" (?<=\S )")  # This is a space after anything but white space.
_NUMBER_EDGE = r"(?<=[0-9])(?=[\n -/:-~])|(?<=[!-/:-~])(?=[0-9])"  # Only ASCII is on its two sides.
_MOST_WORDS, _LONGEST_WORD = 2**17, 64
_shared_int = cache(
    int
)  # Equal ids become one object, since an object takes four times as much as its place in a list.

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# These are the alternatives in the patterns of Qwen, Kimi, Llama 3, GLM, Mistral and GPT-OSS. None of them matches
# across a `_WORD_GAP` or a `_NUMBER_EDGE`, or looks across one.
_WITHIN_WORDS = set(
    "|".join(
        [
            QWEN_WORDS,
            KIMI_WORDS,
            r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*| ?[^\s\p{L}\p{N}]+[\r\n/]*",
            *(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{ending}" for ending in ("", _ENDING)),
            *(rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{ending}" for ending in ("", _ENDING)),
        ]
    ).split("|")
)


class _Remembered(dict[str, tuple[int, ...]]):
    """The tokens of short texts. Unlike `lru_cache`, it doesn't fill up with long texts that never return."""

    def __init__(self, encode: Callable[[str], Iterable[int]]) -> None:
        self._encode = encode

    def __missing__(self, text: str) -> tuple[int, ...]:
        ids = tuple(self._encode(text))
        if len(self) == _MOST_WORDS:
            self.clear()
        if len(text) <= _LONGEST_WORD:
            self[text] = ids
        return ids


class Words:
    """Looks up each word's tokens, which is several times quicker than asking the library for those of a text.

    A new word, such as "16*3=48", is put together from its parts. The tokenizer must be one that `keeps_words_apart`.
    """

    def __init__(self, backend: Backend) -> None:
        added = any_of(token.content for token in backend.get_added_tokens_decoder().values())
        self._edges = re.compile(f"({added.pattern})|{_NUMBER_EDGE}")
        self._parts = _Remembered(lambda part: map(_shared_int, encode_in_windows(backend, part)))
        self._first = _Remembered(self._from_parts)
        self._after_space = _Remembered(lambda word: self._from_parts(" " + word))

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start, after_space = 0, self._after_space
        while start < len(text):  # A list of all the words of a long text would take ten times its memory.
            gap = _WORD_GAP.search(text, start + _WINDOW)
            end = gap.start() if gap else len(text)
            first, *others = _WORD_GAP.split(text[start:end])
            ids += self._first[first]
            for word in others:
                ids += after_space[word]
            start = end
        return ids

    def _from_parts(self, word: str) -> list[int]:
        ids: list[int] = []
        for part in filter(None, self._edges.split(word)):
            ids += self._parts[part]
        return ids


def last_word(text: str) -> str:
    """`text` from its last `_WORD_GAP` on, if that is its last space, or else all of it."""
    start = text.rfind(" ")
    return text[start:] if start > 0 and _WORD_GAP.match(text, start) else text


def keeps_words_apart(backend: Backend) -> bool:
    """Whether the tokenizer's own rules show that no token changes if a text is cut as `Words` cuts it."""
    if not isinstance(backend.model, models.BPE) or backend.model.dropout:
        return False
    if not isinstance(backend.normalizer, normalizers.NFC | None):
        return False
    for token in backend.get_added_tokens_decoder().values():
        if token.lstrip or token.rstrip or token.single_word or token.normalized or _WORD_GAP.search(token.content):
            return False
    steps = [step for step in _splitting_steps(backend) if step["type"] != "Digits"]
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return False
    *splits, to_bytes = steps
    return all(map(_splits_at_gaps, splits)) and bool(splits or to_bytes["use_regex"])


def _splitting_steps(backend: Backend) -> list[dict[str, Any]]:
    if backend.pre_tokenizer is None:
        return []
    state = json.loads(backend.pre_tokenizer.__getstate__())
    return state.get("pretokenizers", [state])


def _splits_at_gaps(step: dict[str, Any]) -> bool:
    if step["type"] != "Split" or step["behavior"] != "Isolated" or step["invert"]:
        return False
    alternatives = set(step["pattern"].get("Regex", "").split("|"))
    # What no alternative matches stays in one piece, so there must be some for white space and for digits.
    has_digits = bool(alternatives & {r"\p{N}", r"\p{N}{1,3}"})
    return r"\s+" in alternatives and has_digits and alternatives <= _WITHIN_WORDS


def encode_in_windows(backend: Backend, text: str) -> list[int]:
    if len(text) <= _WINDOW:
        return backend.encode(text, add_special_tokens=False).ids
    return [_shared_int(token) for ids, _ in windows(backend, text) for token in ids]


def windows(backend: Backend, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """The ids of the whole text's tokens and the characters at which they start, some thousands at a time.

    A window's tokens may be wrong near its ends. So the next window overlaps it, and takes over only where both give
    the same tokens at the same places. If they don't, the window grows, at worst to the end of the text.
    """

    def tokenized(start: int, size: int) -> tuple[list[int], list[int]]:
        encoded = backend.encode(text[start : start + size], add_special_tokens=False)
        return encoded.ids, [start + offset for offset, _ in encoded.offsets]

    def part(tokens: tuple[list[int], list[int]], start: int, end: int) -> tuple[list[int], list[int]]:
        ids, starts = tokens
        wanted = slice(bisect_left(starts, start), bisect_left(starts, end))
        return ids[wanted], starts[wanted]

    def is_open_run(tail: str) -> bool:
        """How white space is cut depends on where it ends. So do digits, if a pattern groups them from the right."""
        return tail.isspace() or (tail.isdigit() and "(?=" in json.dumps(_splitting_steps(backend)))

    # In BPE, tokens are the right ones if each two neighbours are. Other models decide over a word of any length.
    start, size, done = 0, _WINDOW if isinstance(backend.model, models.BPE) else len(text), 0
    current = tokenized(start, size)
    while start + size < len(text):
        end, starts = start + size, current[1]
        # The next window starts at a token, so that it cuts a run of one character as this one does.
        next_start = next(iter(starts[bisect_left(starts, end - _OVERLAP) :]), end)
        following = tokenized(next_start, _WINDOW)
        low, high = end - 3 * _OVERLAP // 4, end - _OVERLAP // 4
        shared = part(current, low, high)
        if shared[0] and shared == part(following, low, high) and not is_open_run(text[high:end]):
            yield part(current, done, low)
            start, size, done, current = next_start, _WINDOW, low, following
        else:
            size *= 2
            current = tokenized(start, size)
    yield part(current, done, len(text) + 1)
