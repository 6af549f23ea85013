"""Builds a tokenizer from the files that folders without a tokenizer.json have."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

Settings = dict[str, Any]  # The content of tokenizer_config.json.

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space as this.
# These patterns cut a text into the words within which tokens merge. The models' files don't hold them.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = (
    r"\p{Han}+"
    + "".join(
        rf"|[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    )
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that fits."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def from_sentencepiece(path: Path, settings: Settings) -> Backend:
    from sentencepiece import sentencepiece_model_pb2

    stored: Any = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    pieces, trainer = list(stored.pieces), stored.trainer_spec
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in pieces]
        backend = Backend(models.Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    else:
        unknown = pieces[trainer.unk_id].piece
        backend = Backend(models.BPE(ids, _implied_merges(ids), unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = settings.get("add_prefix_space", stored.normalizer_spec.add_dummy_prefix)
    scheme = "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme if has_prefix else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)
    whole = [piece for piece in pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED)]
    backend.add_tokens([AddedToken(p.piece, normalized=False, special=p.type == p.CONTROL) for p in whole])
    return backend


def from_merges(path: Path, settings: Settings) -> Backend:
    backend = Backend(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    has_prefix = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(has_prefix), decoders.ByteLevel()
    if "qwen" in str(settings.get("tokenizer_class")).lower():
        backend.normalizer = normalizers.NFC()
        split_words(backend, QWEN_WORDS, has_prefix)
    return backend


def from_tiktoken(path: Path, settings: Settings) -> Backend:
    """Kimi's file. Each line has a token's bytes in base64 and its id, and the settings list the special tokens."""
    if settings.get("tokenizer_class") != "TikTokenTokenizer":
        raise ValueError("only Kimi's way to cut a text into words is known, and the file doesn't hold its own")
    lines = [line.split() for line in path.read_text().splitlines() if line]
    special = {entry["content"]: int(number) for number, entry in settings["added_tokens_decoder"].items()}
    return _from_ranks({b64decode(token): int(number) for token, number in lines}, special, KIMI_WORDS)


def from_tekken(path: Path, settings: Settings) -> Backend:
    """Mistral's file. The special tokens take the first ids, and the file lists more ordinary ones than are used."""
    stored = json.loads(path.read_bytes())
    if not stored.get("special_tokens"):
        raise ValueError("it is of an early version, which doesn't list its special tokens")
    first, size = stored["config"]["default_num_special_tokens"], stored["config"]["default_vocab_size"]
    ids = {b64decode(entry["token_bytes"]): first + entry["rank"] for entry in stored["vocab"][: size - first]}
    special = {entry["token_str"]: entry["rank"] for entry in stored["special_tokens"]}
    backend = _from_ranks(ids, special, stored["config"]["pattern"])
    backend.add_special_tokens(list(special))
    return backend


def split_words(backend: Backend, pattern: str, has_prefix: bool = False) -> None:
    """Make a byte-level tokenizer merge only within the matches of `pattern`."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def _from_ranks(ids: dict[bytes, int], special: dict[str, int], pattern: str) -> Backend:
    # A byte-level vocabulary spells a printable byte as itself, and the other bytes as the characters from 256 on.
    printable = set(pre_tokenizers.ByteLevel.alphabet())
    others = [byte for byte in range(256) if chr(byte) not in printable]
    characters = {byte: 256 + index for index, byte in enumerate(others)}
    spelt = {token.decode("latin-1").translate(characters): ids[token] for token in sorted(ids, key=ids.__getitem__)}
    backend = Backend(models.BPE(spelt | special, _implied_merges(spelt), ignore_merges=True))
    backend.decoder = decoders.ByteLevel()
    split_words(backend, pattern)
    return backend


def _implied_merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """For a file without merges. Any two pieces that join to a third are one, and earlier pieces are made first."""
    splits = [(text[:cut], text[cut:]) for text in ids for cut in range(1, len(text))]
    return [(left, right) for left, right in splits if left in ids and right in ids]
