"""A model folder's tokenizer, built as Transformers would build it, without importing Transformers."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, processors
from tokenizers import Tokenizer as Backend

from loraga.data.tokens import vocabularies
from loraga.data.tokens.cutting import Words, encode_in_windows, keeps_words_apart, last_word, windows
from loraga.data.tokens.vocabularies import Settings, any_of
from loraga.errors import InputError
from loraga.storage import read_json

# Put inside a token's spelling, this keeps it from being recognized, and `encode` takes it out again.
# It has only digits, so that it survives whatever a chat template does to a message.
_TEXT_MARK = "730195846205517348026491"
_CONTEXT = 200  # Characters further back than this don't change how a text is tokenized.

_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A folder's tokenizer is read from the first of these that it has. With each goes whether a text gets the start token,
# unless the settings say.
VOCABULARIES: dict[str, tuple[Callable[[Path, Settings], Backend], bool]] = {
    "tokenizer.json": (lambda path, settings: Backend.from_file(str(path)), False),
    "tokenizer.model": (vocabularies.from_sentencepiece, True),
    "sentencepiece.bpe.model": (vocabularies.from_sentencepiece, True),  # This is PaddleNLP's name for it.
    "vocab.json": (vocabularies.from_merges, False),
    "tekken.json": (vocabularies.from_tekken, True),
    "tiktoken.model": (vocabularies.from_tiktoken, False),
}


def text_keeper(spellings: Collection[str]) -> Callable[[str], str]:
    """A function that marks these tokens' spellings in a text, so that they will be tokenized as ordinary text."""
    if not spellings:
        return lambda text: text
    pattern = any_of(text for text in spellings if len(text) > 1)
    return lambda text: pattern.sub(lambda found: found[0][0] + _TEXT_MARK + found[0][1:], text)


class Tokenizer:
    """Loads on first use, so that tokenized data needs no tokenizer files."""

    def __init__(self, folder: Path, new_special_tokens: Sequence[str] = ()) -> None:
        """Each of the new tokens that the folder lacks gets the next free id."""
        self.folder, self.new_special_tokens = folder, list(new_special_tokens)

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.folder)

    @cached_property
    def _backend(self) -> Backend:
        backend = _load_backend(self.folder, self.settings)
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([text for text in self.new_special_tokens if text not in known])
        return backend

    @cached_property
    def digest(self) -> str | None:
        """It covers the tokenizer as it was loaded. A folder without a usable one has none."""
        try:
            described = [self._backend.to_str(), self.settings, self._named_ends]
        except InputError:  # Rows that need the tokenizer raise this again.
            return None
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    @property
    def new_ids(self) -> list[int]:
        return [self._backend.token_to_id(text) for text in self.new_special_tokens]

    def added_entries(self) -> dict[int, dict[str, Any]]:
        """All added tokens in the order of their ids, as a tokenizer's files describe them."""
        added = self._backend.get_added_tokens_decoder()
        keys = ("content", *_TOKEN_OPTIONS)
        return {token: {key: getattr(added[token], key) for key in keys} for token in sorted(added)}

    @cached_property
    def _backend_for_marks(self) -> Backend:
        """It looks for added tokens first, and only then takes the marks out."""
        state = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": _TEXT_MARK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [unmark, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] = False
        return Backend.from_str(json.dumps(state))

    @cached_property
    def _words(self) -> Words | None:
        return Words(self._backend) if keeps_words_apart(self._backend) else None

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        backend = self._backend_for_marks if _TEXT_MARK in text else self._backend
        if special_tokens:
            return backend.encode(text).ids
        if backend is self._backend and self._words is not None:
            return self._words.encode(text)
        return encode_in_windows(backend, text)

    def encode_start(self, text: str) -> list[int]:
        """`text` at the start of a row, with the tokenizer's start token exactly once and no end token."""
        ids = self.encode(text)
        return ids if ids[: len(self._start_ids)] == self._start_ids else self._start_ids + ids

    @cached_property
    def _start_ids(self) -> list[int]:
        encoded = self._backend.encode("a")
        added = [*encoded.special_tokens_mask, 0].index(0)
        return encoded.ids[:added]

    def encode_after(self, before: str, text: str) -> list[int]:
        """The tokens of `text` where it continues `before`, whose own tokens must stay as they are.

        On its own, `text` could gain a leading space. If it would merge with the end of `before`, it is
        tokenized after something that it doesn't merge with.
        """
        near = before[-_CONTEXT:] if self._words is None else last_word(before[-_CONTEXT:])
        for context in (near, "\n", "0") if before and text else ():
            start, joined = self.encode(context), self.encode(context + text)
            if joined[: len(start)] == start:
                return joined[len(start) :]
        return self.encode(text)

    def last_tokens(self, text: str, count: int) -> str:
        """The end of `text` that holds its last `count` tokens."""
        backend = self._backend_for_marks if _TEXT_MARK in text else self._backend
        starts = deque((start for _, own in windows(backend, text) for start in own), maxlen=count + 1)
        return text[starts[1] :] if len(starts) > count else text

    def decode(self, ids: Sequence[int], leaving_out: Container[int | None] = ()) -> str:
        """Special tokens are spelt out."""
        return self._backend.decode([token for token in ids if token not in leaving_out], skip_special_tokens=False)

    def decode_answer(self, ids: Sequence[int], stop_ids: Iterable[int]) -> str:
        """What a model wrote. Tags such as <think> are part of that, but start, end and padding tokens are not."""
        silent = {self.special_id(f"{name}_token") for name in ("bos", "pad", "unk")}
        return self.decode(ids, silent.union(stop_ids))

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """The `bos_token` and its like, as a chat template gets them."""
        found = {key: _token_text(value) for key, value in self.settings.items() if key.endswith("_token")}
        return {key: text for key, text in found.items() if text}

    @cached_property
    def added_tokens(self) -> dict[str, bool]:
        """Whether each token that is matched whole is a special one. Runs of spaces and plain words are left out."""
        tokens = self._backend.get_added_tokens_decoder().values()
        return {t.content: t.special for t in tokens if t.content.strip(" \t\n▁") and not t.content.isalnum()}

    @property
    def special_spellings(self) -> set[str]:
        return {text for text, is_special in self.added_tokens.items() if is_special}

    def vocabulary(self) -> dict[int, str]:
        """Each id's spelling."""
        return {token: spelling for spelling, token in self._backend.get_vocab().items()}

    def token_id(self, spelling: str) -> int | None:
        return self._backend.token_to_id(spelling)

    def spelling(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def special_id(self, name: str) -> int | None:
        """The id of the `bos_token`, say."""
        return self.token_id(self.special_tokens.get(name, ""))

    def spellings(self, text: str, vocab_size: int) -> set[int]:
        """The single tokens that stand for `text`. SentencePiece has one for a word's start and one for its middle."""
        ids, found = self.encode(text), {token for token in range(vocab_size) if self.decode([token]) == text}
        return found.union(ids) if len(ids) == 1 else found

    def stop_ids(self, model_config: dict[str, Any] | None = None) -> frozenset[int]:
        """The tokens that end an answer, as the tokenizer, the model and its generation config name them."""
        return frozenset([self.eos_id, *self._named_ends, *listed_ends(model_config or {})])

    @cached_property
    def _named_ends(self) -> list[int]:
        paths = [self.folder / name for name in ("config.json", "generation_config.json")]
        return [token for path in paths if path.is_file() for token in listed_ends(read_json(path))]

    @cached_property
    def eos_id(self) -> int:
        token = self.special_id("eos_token")
        if token is not None:
            return token
        if not self._named_ends:
            raise InputError(f"the tokenizer in {self.folder} has no eos_token to end an answer with")
        return self._named_ends[0]


def listed_ends(config: dict[str, Any]) -> list[int]:
    """The end tokens of a config. A multimodal one may have them beside its language model's settings, or in them."""
    named, inner = config.get("eos_token_id"), config.get("text_config")
    own = [token for token in (named if isinstance(named, list) else [named]) if isinstance(token, int) and token >= 0]
    return own + listed_ends(inner) if isinstance(inner, dict) else own


def read_settings(folder: Path) -> Settings:
    """The content of tokenizer_config.json. Older folders keep their added tokens in two further files."""

    def read(name: str) -> Settings:
        stored = read_json(folder / name) if (folder / name).is_file() else {}
        return {key: value for key, value in stored.items() if value is not None}

    settings = read("tokenizer_config.json")
    if not settings and (folder / "tekken.json").is_file():  # Mistral's own library needs no settings.
        settings = {"bos_token": "<s>", "eos_token": "</s>"}
    if "added_tokens_decoder" in settings:
        return read("special_tokens_map.json") | settings
    added = {number: {"content": text} for text, number in read("added_tokens.json").items()}
    return settings | read("special_tokens_map.json") | {"added_tokens_decoder": added}


def _token_text(entry: object) -> str | None:
    """The settings give a token as its text, or as a mapping with its options."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) and text else None


def _load_backend(folder: Path, settings: Settings) -> Backend:
    path = next((folder / name for name in VOCABULARIES if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no tokenizer. Set tokenizer_name_or_path, or give tokenized rows.")
    read, adds_start = VOCABULARIES[path.name]
    try:
        backend = read(path, settings)
        # Qwen3.5 names its own pattern, which a tokenizer.json lacks if it was saved through the class of Qwen2.
        if pattern := settings.get("pretokenize_regex"):
            vocabularies.split_words(backend, pattern, bool(settings.get("add_prefix_space")))
        _add_listed_tokens(backend, settings)
    except Exception as error:  # The libraries raise a bare Exception.
        raise InputError(f"could not read {path} ({error}). The folder needs a sound tokenizer.json.") from error
    if path.name != "tokenizer.json" and settings.get("add_bos_token", adds_start):
        start = _token_text(settings.get("bos_token", "<s>")) or ""
        number = backend.token_to_id(start)
        if number is not None:
            backend.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=[(start, number)])
    backend.no_truncation()
    backend.no_padding()
    return backend


def _add_listed_tokens(backend: Backend, settings: Settings) -> None:
    """Add the tokens that the settings list, in the order of their ids, and then the ones that they only name."""
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    special = list(filter(None, map(_token_text, named)))
    listed = settings["added_tokens_decoder"]
    entries = [listed[number] for number in sorted(listed, key=int)] + [{"content": text} for text in special]
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    tokens = []
    for entry in entries:
        text = entry["content"]
        if text not in known:
            known.add(text)
            options = {"special": text in special, "normalized": text not in special} | entry
            tokens.append(AddedToken(text, **{key: options[key] for key in _TOKEN_OPTIONS if key in options}))
    backend.add_tokens(tokens)
