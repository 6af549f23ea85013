"""A model folder's tokenizer and files, and rows without a chat template."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from loraga.base.checkpoint import Checkpoint
from loraga.data.tokens.chat import choose_template
from loraga.data.tokens.tokenizer import Tokenizer
from tests.support import rows, tiny

PLUM = {"src": "Name a fruit.", "tgt": "Plum."}


def pieces(model, record, **keys):
    data = rows.open_data(model, tiny.write_jsonl(model / "rows.jsonl", [record]), **keys)
    (row,), notes = data.train.rows_of(0)
    ((prompt, answer),) = rows.learned_turns([row])
    assert not notes
    return [[data.encoder.tokenizer.spelling(token) for token in ids] for ids in (prompt, answer)]


@pytest.fixture
def metaspace(tmp_path):
    """Its tokenizer puts a space before a text, and both a start and an end token around it."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=["\n", "0"], show_progress=False)
    backend.train_from_iterator(["Name a fruit. Answer: Plum."], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    backend.save(str(tiny.write_model(tmp_path) / "tokenizer.json"))
    return tmp_path


@pytest.mark.parametrize("opening", ["Answer:\n", "Answer:", "Answer: ", "P"])
@pytest.mark.parametrize("answer", ["Plum.", " Plum.", "lum."])
def test_an_answer_gains_no_space_and_changes_no_token_of_the_prompt(metaspace, opening, answer):
    prompt, learned = pieces(metaspace, PLUM | {"tgt": answer}, prompt_template="{src} " + opening)
    plain = tokenizers.Tokenizer.from_file(str(metaspace / "tokenizer.json"))
    assert prompt == plain.encode(f"Name a fruit. {opening}").tokens[:-1]
    assert "".join(learned) == answer.replace(" ", "▁") + "</s>"


@pytest.mark.parametrize(
    "record", [PLUM, {"src": "<s>Name a fruit.", "tgt": "Plum.</s>"}, PLUM | {"tgt": "Plum.</s>\n"}]
)
def test_the_start_and_end_tokens_occur_once(metaspace, record):
    prompt, learned = pieces(metaspace, record)
    assert (
        [token for token in prompt + learned if token in ("<s>", "</s>")] == [prompt[0], learned[-1]] == ["<s>", "</s>"]
    )


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("name", ["tokenizer.model", "sentencepiece.bpe.model"])
def test_sentencepiece_with_added_tokens(tmp_path, kind, name):
    own = rows.write_sentencepiece(tiny.write_model(tmp_path, vocab_size=320, eos_token_id=2), kind, name)
    added = {own.vocab_size() + index: {"content": text, "special": True} for index, text in enumerate(rows.TOKENS)}
    settings = {"bos_token": "<s>", "eos_token": "<done>", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "<s>" + rows.template()}))
    text, tokenizer = "Name a plum,  é 12\n", Tokenizer(tmp_path)
    assert tokenizer.encode_start(text) == own.encode(text, add_bos=True) and tokenizer.decode(own.encode(text)) == text
    prompt, learned = pieces(tmp_path, PLUM)
    assert [token for token in prompt if token in ("<s>", *rows.TOKENS)] == ["<s>", "<turn>", "<done>", "<turn>"]
    assert "".join(learned[:-1]) == "Plum." and learned[-1] == "<done>"
    assert tokenizer.encode("</s><think>") == [own.eos_id(), own.vocab_size() + 2]


def test_a_folders_files_are_chosen_as_transformers_chooses_them(tmp_path):
    tiny.write_tokenizer(tiny.write_model(tmp_path, shards=2, seed=1), chat_template="from the config")
    tiny.write_model(tmp_path / "single")
    (tmp_path / "single" / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert [path.name for path in Checkpoint(tmp_path).files] == ["model.safetensors"]
    (tmp_path / "chat_template.json").write_text('{"chat_template": "for a processor"}')
    assert choose_template(None, "", tmp_path) == "from the config"
    (tmp_path / "chat_template.jinja").write_text("from the file")
    assert choose_template(None, "", tmp_path) == "from the file"
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    assert Tokenizer(tmp_path).eos_id == 0
    tiny.write_tokenizer(tmp_path, added_tokens_decoder={})
    assert Tokenizer(tmp_path).eos_id == 1


def test_a_row_with_tools_gets_the_template_for_tools(tmp_path):
    named = [{"name": name, "template": name + rows.template()} for name in ("default", "tool_use")]
    model = tiny.write_tokenizer(tiny.write_model(tmp_path), rows.TOKENS, chat_template=named)
    data = rows.open_data(model, tiny.write_jsonl(model / "a.jsonl", [PLUM, PLUM | {"tools": [{"name": "f"}]}]))
    texts = [rows.marked(data.train.rows_of(index)[0][0], data.encoder.tokenizer) for index in (0, 1)]
    assert [text.partition("<turn>")[0] for text in texts] == ["default", "tool_use"]
