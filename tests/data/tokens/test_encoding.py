"""From rows to tokens and labels. The tiny tokenizer has one token for each byte."""

import json

import pytest
import tokenizers

from loraga import InputError
from loraga.config.loading import load_config
from loraga.config.schema import RunConfig
from loraga.data.tokens.encoder import Encoder
from loraga.data.tokens.tokenizer import Tokenizer
from loraga.job.plan import Plan
from tests.support import tiny
from tests.support.commands import flags

JINJA = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
TWO_ROUNDS = {"src": ["ab", "e"], "tgt": ["cd", "f"]}


@pytest.fixture
def encode(settings, tmp_path):
    def text_and_learned(rows, **keys):
        """Each row as text, and the part of it with labels."""
        keys = settings | {"dataset_name_or_path": tiny.write_jsonl(tmp_path / "rows.jsonl", rows)} | keys
        plan = Plan(load_config(flags(keys), RunConfig))
        tokenized, notes = plan.train_data.tokenize()
        backend = plan.encoder.tokenizer._backend
        texts = [
            tuple(
                backend.decode(ids, skip_special_tokens=False)
                for ids in ([*row.input_ids, row.labels[-1]], row.labels[row.labels >= 0].tolist())
            )
            for row in map(tokenized.__getitem__, range(len(tokenized)))
        ]
        return texts, notes

    return text_and_learned


@pytest.fixture
def chat_model(tmp_path):
    tiny.write_tokenizer(tiny.write_model(tmp_path / "chat"), chat_template=JINJA)
    return tmp_path / "chat"


def test_without_a_chat_template(encode):
    texts, notes = encode([{"src": "{x}", "tgt": "b"}, TWO_ROUNDS], prompt_template="Q {src} {y}:")
    assert texts == [("Q {x} {y}:b</s>", "b</s>"), ("Q ab {y}:cd</s>Q e {y}:f</s>", "cd</s>f</s>")] and not notes


def test_the_chat_template_key(encode, chat_model, tmp_path):
    own = [("<s>[u]ab</s>[a]cd</s>[u]e</s>[a]f</s>", "cd</s>f</s>")]
    (tmp_path / "marked.jinja").write_text(
        JINJA.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}")
    )
    (tmp_path / "chat_template.json").write_text(
        json.dumps({"system": "S\n", "conversation": ["{{index}} {{user}}>", "{{bot}}\n"], "query": "{{query}}>"})
    )
    assert encode([TWO_ROUNDS], model_name_or_path=chat_model)[0] == own
    assert encode([TWO_ROUNDS], chat_template=tmp_path / "marked.jinja")[0] == own
    assert encode([TWO_ROUNDS], chat_template=chat_model)[0] == own
    assert encode([TWO_ROUNDS], chat_template=tmp_path)[0] == [
        ("S\n0 ab>cd</s>", "cd</s>"),  # This template has no end token, so no later turn follows one.
        ("S\n0 ab>cd\n1 e>f</s>", "f</s>"),
    ]
    for off in ("none", "None"):
        assert encode([TWO_ROUNDS], model_name_or_path=chat_model, chat_template=off)[0] == [
            ("abcd</s>ef</s>", "cd</s>f</s>")
        ]
    with pytest.raises(InputError, match="chat_template: gone does not exist"):
        encode([TWO_ROUNDS], chat_template="gone")


def test_answers_inside_a_prompt_are_not_learned(encode, chat_model):
    prompt = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    ((_, learned),), _ = encode([{"prompt": prompt, "completion": "d"}], model_name_or_path=chat_model)
    assert learned == "d</s>"


def test_cuts_and_drops_are_counted_with_their_reasons(encode):
    rows = [
        {"src": "0123456789", "tgt": "a"},
        {"src": "ab", "tgt": "0123456789"},
        {"src": ["first", "e"], "tgt": ["turn", "f"]},
        {"src": "ab", "tgt": " "},
        {"messages": [{"role": "user", "content": "alone"}]},
        {"input_ids": list(range(66, 86)), "labels": list(range(66, 86))},
    ]
    texts, notes = encode(rows, src_length=4, max_length=8)
    assert texts[:3] == [("6789a</s>", "a</s>"), ("ab012345", "012345"), ("ef</s>", "f</s>")]
    assert len(texts) == 4 and len(texts[3][0]) == 20  # tokenized rows are used as given
    for line, reason in enumerate(
        ["start of the prompt", "end of the answer", "early turns", "answer is empty", "no token to learn"], 1
    ):
        assert any(reason in note and "1 of 6 rows" in note and f"line {line}" in note for note in notes), notes
    with pytest.raises(InputError, match="prompt alone fills max_length 8"):
        encode(rows[:1], max_length=8, src_length=20)
    assert encode(rows[:1], max_length=8)[0] == [("456789a</s>", "a</s>")]


def test_the_sample_is_drawn_from_the_whole_file_by_the_seed(settings, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"src": str(n), "tgt": "x" * (n % 2)} for n in range(1000)])
    keys = settings | {"dataset_name_or_path": rows, "loraga_init_samples": 64}
    first, again, other = (
        Plan(load_config(flags(keys | {"seed": seed}), RunConfig)).request.sample.indices for seed in (1, 1, 2)
    )
    assert first == again != other and len(set(first)) == 64
    assert {index // 250 for index in first} == {0, 1, 2, 3} and all(index % 2 for index in first)


def test_no_part_of_a_prompt_is_dropped_without_a_word(encode):
    assert encode([{"instruction": "a", "input": "b", "response": "c"}]) == ([("a\nbc</s>", "c</s>")], [])
    assert "1 of 2 rows have an empty prompt" in encode([{"src": "", "tgt": "ab"}, {"src": "c", "tgt": "d"}])[1][0]
    row = {"question": "a", "context": "b", "answer": "c"}
    assert "the column 'context' is not part of the prompt" in encode([row])[1][0]
    assert encode([row], src_field="question", tgt_field="answer")[1] == []


def test_a_tokenized_prompt_ends_before_its_last_run_of_labels(llama):
    tokenizer = Tokenizer(llama)
    ids = tokenizer.encode("q1a1q2a2..")
    labels = [token if learned == "x" else -100 for token, learned in zip(ids, "--xx--xx--", strict=True)]
    split = Encoder(tokenizer, None, None, 99, 99).split
    assert split({"input_ids": ids, "labels": labels}) == (ids[:6], "q1a1q2", "a2")
    assert split({"input_ids": ids, "labels": [-100] * 10}) == (ids, "q1a1q2a2..", None)


def test_a_stop_token_has_all_of_its_spellings(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, ".": 1, "▁.": 2, "a": 3}, [("▁", ".")]))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).spellings(".", 4) == {1, 2} and Tokenizer(tmp_path).spellings("a.", 4) == set()
