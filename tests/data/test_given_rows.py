"""Rows in memory give the tokens, notes and errors that the same rows give from a file."""

import copy

import datasets
import numpy as np
import pytest

from loraga import InputError
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.families import open_architecture
from loraga.job.data import open_data
from tests.support import tiny
from tests.support.rows import chat

CALLS = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"x": 1}, {"y": "z"})]
FORMATS = {
    "pairs": [{"question": f"q {number}", "answer": "a", "source": "web"} for number in range(300)],
    "messages": [chat("Q", "A", tool_calls=[call]) for call in CALLS] + [chat("Q", "A", "R", "")],
    "text": [{"text": "some text"}, {"text": None}, {"text": "more"}],
    "tokens": tiny.token_rows(5, seed=1),
}


@pytest.fixture
def opened(llama):
    def open_with(source, **keys):
        config = check_config({"model_name_or_path": str(llama), "chat_template": "chatml"} | keys, RunConfig)
        return open_data(source, config, open_architecture(llama))

    return open_with


def examples(data):
    return [data.example(index)[1] for index in range(len(data))]


@pytest.mark.parametrize("name", FORMATS)
def test_every_kind_of_source_gives_the_files_tokens_and_notes(opened, tmp_path, name):
    rows, path = copy.deepcopy(FORMATS[name]), tiny.write_jsonl(tmp_path / "rows.jsonl", FORMATS[name])
    expected, expected_notes = opened(path).train.tokenize()
    expected_notes = [note.replace(str(path), "the given data").replace("line", "row") for note in expected_notes]
    table = datasets.Dataset.from_list(rows)
    for source in (rows, iter(rows), table, table.with_format("numpy"), table.to_iterable_dataset()):
        tokenized, notes = opened(source).train.tokenize()
        assert (tokenized.digest, notes) == (expected.digest, expected_notes), source
    assert rows == FORMATS[name] and opened([path]).train.tokenize()[0].digest == expected.digest


def test_arrays_and_tuples_count_as_lists(opened):
    given = [{"input_ids": np.array([5, 6, 7]), "labels": (-100, np.int64(6), 7)}, {"src": "a", "tgt": np.float32(0.1)}]
    assert examples(opened(given).train) == [{"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}, chat("a", "0.1")]


def test_a_data_sets_label_names_order_and_transform_count(opened):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    moods = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, -1]}, features).select([1, 0])
    assert examples(opened(moods).train) == [chat("b", "glad"), chat("a", "sad")]
    loud = moods.with_transform(lambda batch: batch | {"text": [text.upper() for text in batch["text"]]})
    assert examples(opened(loud).train) == [chat("B", "glad"), chat("A", "sad")]


def test_rows_are_held_out_as_a_files_are(opened, tmp_path):
    sources = FORMATS["pairs"], tiny.write_jsonl(tmp_path / "rows.jsonl", FORMATS["pairs"])
    given, from_file = (opened(source, eval_split=7) for source in sources)
    assert examples(given.held_out) == examples(from_file.held_out) and len(given.train) == 293


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([{"src": "a", "tgt": "b"}, {"src": "a", "tgt": float("nan")}], "the given data, row 2: tgt must be text"),
        ([{"src": "a", "tgt": object()}], "row 1: tgt must be text, but is a object"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "row 1: .*preference"),
        ([{"input_ids": [10**6], "labels": [1]}], "row 1: input_ids holds 1000000"),
        ([{"src": "a", "tgt": "b"}, "b.jsonl"], "row 2: expected a dict of columns, but found 'b.jsonl'"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list([{"text": "a"}])), "found 'train'.*one split"),
        ([], "the given data is empty"),
        (None, "must be a path or a list of rows, not None"),
    ],
)
def test_a_mistake_names_its_row(opened, source, cause):
    with pytest.raises(InputError, match=cause):
        opened(source)
