"""Builds the tokenizer that Transformers would build from a folder's files, without importing Transformers."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from loraga.errors import InputError
from loraga.storage import read_json

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space as this.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = dict[str, Any]


def read_settings(folder: Path) -> Settings:
    """The content of tokenizer_config.json. Older folders keep their added tokens in two further files."""

    def read(name: str) -> Settings:
        stored = read_json(folder / name) if (folder / name).is_file() else {}
        return {key: value for key, value in stored.items() if value is not None}

    settings = read("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return read("special_tokens_map.json") | settings
    added = {number: {"content": text} for text, number in read("added_tokens.json").items()}
    return settings | read("special_tokens_map.json") | {"added_tokens_decoder": added}


def token_text(entry: object) -> str | None:
    """The settings give a token as its text, or as a mapping with its options."""
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) and text else None


def load_backend(folder: Path, settings: Settings) -> Tokenizer:
    readers = {
        "tokenizer.json": lambda path, settings: Tokenizer.from_file(str(path)),
        "tokenizer.model": _from_sentencepiece,
        "sentencepiece.bpe.model": _from_sentencepiece,  # This is PaddleNLP's name for it.
        "vocab.json": _from_merges,
    }
    path = next((folder / name for name in readers if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no tokenizer. Set tokenizer_name_or_path, or give tokenized rows.")
    try:
        backend = readers[path.name](path, settings)
        _add_listed_tokens(backend, settings)
    except Exception as error:  # The libraries raise a bare Exception.
        raise InputError(f"could not read {path} ({error}). The folder needs a sound tokenizer.json.") from error
    if path.name != "tokenizer.json" and settings.get("add_bos_token", path.name != "vocab.json"):
        start = token_text(settings.get("bos_token", "<s>")) or ""
        number = backend.token_to_id(start)
        if number is not None:
            backend.post_processor = processors.TemplateProcessing([start, "$A"], special_tokens=[(start, number)])
    backend.no_truncation()
    backend.no_padding()
    return backend


def _from_sentencepiece(path: Path, settings: Settings) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    stored: Any = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    pieces, trainer = list(stored.pieces), stored.trainer_spec
    ids = {piece.piece: number for number, piece in enumerate(pieces)}
    if trainer.model_type == trainer.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in pieces]
        backend = Tokenizer(models.Unigram(scored, trainer.unk_id, trainer.byte_fallback))
    else:
        # The file has no merges. Any two pieces that join to a third are one, and earlier pieces are made first.
        splits = [(text[:cut], text[cut:]) for text in ids for cut in range(1, len(text))]
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        unknown = pieces[trainer.unk_id].piece
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    has_prefix = settings.get("add_prefix_space", stored.normalizer_spec.add_dummy_prefix)
    scheme = "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme if has_prefix else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if has_prefix else steps)
    whole = [piece for piece in pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED)]
    backend.add_tokens([AddedToken(p.piece, normalized=False, special=p.type == p.CONTROL) for p in whole])
    return backend


def _from_merges(path: Path, settings: Settings) -> Tokenizer:
    backend = Tokenizer(models.BPE.from_file(str(path), str(path.with_name("merges.txt"))))
    is_qwen = "qwen" in str(settings.get("tokenizer_class")).lower()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=not is_qwen)
    backend.pre_tokenizer, backend.decoder = to_bytes, decoders.ByteLevel()
    if is_qwen:
        backend.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return backend


def _add_listed_tokens(backend: Tokenizer, settings: Settings) -> None:
    """Add the tokens that the settings list, in the order of their ids, and then the ones that they only name."""
    named = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    special = list(filter(None, map(token_text, named)))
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
