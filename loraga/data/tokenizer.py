"""A model folder's tokenizer."""

from collections.abc import Container, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from loraga.errors import InputError
from loraga.storage import read_json


class Tokenizer:
    """Loads on first use, so that tokenized data needs no tokenizer files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (self.folder / name).is_file():
                settings |= {key: value for key, value in read_json(self.folder / name).items() if value is not None}
        return settings

    @cached_property
    def _backend(self) -> Any:
        if (path := self.folder / "tokenizer.json").is_file():
            try:
                backend = tokenizers.Tokenizer.from_file(str(path))
            except Exception as error:  # the library raises a bare Exception
                raise InputError(f"could not read {path}: {error}") from error
            backend.no_truncation()
            backend.no_padding()
            return backend
        if not any(self.folder.glob("*.model")) and not (self.folder / "vocab.json").is_file():
            raise InputError(f"{self.folder} has no tokenizer. Set tokenizer_name_or_path, or give tokenized rows.")
        from paddlenlp.transformers import AutoTokenizer, LlamaTokenizer

        try:
            if (path := self.folder / "tokenizer.model").is_file():  # a name that AutoTokenizer doesn't look for
                switches = {key: self.settings[key] for key in ("add_bos_token",) if key in self.settings}
                return LlamaTokenizer(str(path), **self.special_tokens, **switches)
            return AutoTokenizer.from_pretrained(str(self.folder.resolve()))
        except Exception as error:  # it fails in many ways on a folder that it doesn't understand
            raise InputError(
                f"could not load the tokenizer in {self.folder} ({error}). Add its tokenizer.json."
            ) from error

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        encoded = self._backend.encode(text, add_special_tokens=special_tokens)
        return encoded.ids if isinstance(encoded, tokenizers.Encoding) else encoded["input_ids"]

    def decode(self, ids: Sequence[int], leaving_out: Container[int] = ()) -> str:
        ids = [token for token in ids if token not in leaving_out]
        if not isinstance(self._backend, tokenizers.Tokenizer):  # a model's vocabulary may be padded beyond it
            ids = [token for token in ids if token < len(self._backend)]
        return self._backend.decode(list(ids), skip_special_tokens=True)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        found = {key: self.settings.get(key) for key in ("bos_token", "eos_token", "unk_token", "pad_token")}
        return {key: value["content"] if isinstance(value, dict) else value for key, value in found.items() if value}

    def special_id(self, name: str) -> int | None:
        """The id of the `bos_token`, say."""
        if isinstance(self._backend, tokenizers.Tokenizer):
            return self._backend.token_to_id(self.special_tokens.get(name, ""))
        return getattr(self._backend, f"{name}_id")

    def spellings(self, text: str, vocab_size: int) -> set[int]:
        """The single tokens that stand for `text`. SentencePiece has one for a word's start and one for its middle."""
        ids = self.encode(text)
        return {token for token in range(vocab_size) if self.decode([token]) == text}.union(
            ids if len(ids) == 1 else ()
        )

    def stop_ids(self, model_config: dict[str, Any]) -> frozenset[int]:
        """The tokens that end an answer, as the tokenizer, the model and its generation config name them."""
        path = self.folder / "generation_config.json"
        named = [config.get("eos_token_id") for config in (model_config, read_json(path) if path.is_file() else {})]
        lists = [ids if isinstance(ids, list) else [ids] for ids in named if ids is not None]
        return frozenset([self.eos_id]).union(*lists)

    @cached_property
    def eos_id(self) -> int:
        if (token_id := self.special_id("eos_token")) is not None:
            return token_id
        config = self.folder / "config.json"
        eos = read_json(config).get("eos_token_id") if config.is_file() else None
        if eos is None:
            raise InputError(f"the tokenizer in {self.folder} has no eos_token to end an answer with")
        return eos[0] if isinstance(eos, list) else eos
