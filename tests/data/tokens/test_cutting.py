"""Tokens that come from words or from windows are those that the library gives for the whole text."""

import random
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers
from tokenizers import Tokenizer as Backend

from loraga.data.examples.values import folded
from loraga.data.tokens import cutting
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.data.tokens.vocabularies import KIMI_WORDS, QWEN_WORDS

PIECES = [*"aabA019  \n\n\t\r.=/'é½中\u0301\u00a0\u3000\x1c", "'s", " a", "<t>", "<t2>", "<t2>>"]
MISTRAL_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])


# Each has its pre-tokenizer, its normalizer, the options of its added tokens, and whether its words are looked up.
KINDS = {
    "gpt2": (GPT2, None, {}, True),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]), None, {}, True),
    "qwen": (split_by(QWEN_WORDS), normalizers.NFC(), {}, True),
    "kimi": (split_by(KIMI_WORDS), None, {}, True),
    "mistral": (split_by(MISTRAL_WORDS), None, {}, True),
    "qwen3.5": (split_by(QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")), normalizers.NFC(), {}, True),
    "tokens that take the next space": (GPT2, None, {"rstrip": True}, False),
    "a space before the text": (pre_tokenizers.ByteLevel(add_prefix_space=True), None, {}, False),
    "digits from the right": (split_by(r"\d{1,3}(?=(?:\d{3})*\b)|\s+"), None, {}, False),
    "no words": (BYTES, normalizers.Prepend(" "), {}, False),
}


def texts(count, length):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES, k=generator.randrange(length))) for _ in range(count)]


@cache
def trained():
    """Its merges cross every edge, so a cut in a wrong place changes the tokens."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=BYTES.alphabet(), show_progress=False)
    backend.train_from_iterator([*texts(500, 40), *(piece * 8 for piece in PIECES * 3)], trainer)
    return backend.to_str()


@pytest.fixture(params=KINDS)
def both(request, tmp_path):
    backend = Backend.from_str(trained())
    backend.pre_tokenizer, normalizer, options, has_words = KINDS[request.param]
    if normalizer:
        backend.normalizer = normalizer
    backend.add_special_tokens([AddedToken(text, normalized=False, **options) for text in ("<t>", "<t2>", "<t2>>")])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert cutting.keeps_words_apart(backend) == has_words
    return Tokenizer(tmp_path), backend


def test_short_texts_alone_and_after_others(both, monkeypatch):
    monkeypatch.setattr(cutting, "_MOST_WORDS", 100)
    ours, library = both
    before = "a"
    for text in texts(300, 30):
        assert ours.encode(text) == library.encode(text).ids, repr(text)
        start, joined = library.encode(before).ids, library.encode(before + text).ids
        if text and joined[: len(start)] == start:
            assert ours.encode_after(before, text) == joined[len(start) :], repr((before, text))
        before = text or before


def test_long_texts_and_long_runs(both, monkeypatch):
    monkeypatch.setattr(cutting, "_WINDOW", 256)
    monkeypatch.setattr(cutting, "_OVERLAP", 64)
    ours, library = both
    runs = ["a" * 1001, "b" + "ab" * 500, "019" * 333 + "1", "019" * 333, "中" * 700, "a\n" + " " * 900 + "\na"]
    for text in [*texts(3, 2000), *runs, "".join(runs)]:
        whole = library.encode(text)
        assert ours.encode(text) == whole.ids, repr(text[:20])
        assert ours.last_tokens(text, 7) == text[whole.offsets[-7][0] :]


def test_the_library_never_gets_much_of_a_long_text(monkeypatch):
    monkeypatch.setattr(cutting, "_WINDOW", 256)
    monkeypatch.setattr(cutting, "_OVERLAP", 64)
    backend, lengths = Backend.from_str(trained()), []

    class Watched:
        model = backend.model

        def encode(self, text, **options):
            lengths.append(len(text))
            return backend.encode(text, **options)

    text = "".join(texts(300, 40)) + "a" * 5000
    assert cutting.encode_in_windows(Watched(), text) == backend.encode(text).ids
    assert max(lengths) <= 1024 < len(text) / 10


def test_a_long_text_is_folded_as_a_short_one():
    text = "Straße  " * 9000 + " " * 140_000 + "x" * 70_000 + "\nY "
    assert folded(text, " ") == " ".join(text.casefold().split())
