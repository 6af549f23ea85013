"""The chat formats against `apply_chat_template`."""

import json

import pytest

from loraga.base.hub import locate
from loraga.config.loading import check_config
from loraga.config.schema import RunConfig
from loraga.job.plan import Plan
from tests.support import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif(not tiny.SHARED_DATA.exists(), reason=f"needs the public data sets in {tiny.SHARED_DATA}"),
]


def alternating(texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


AS_MESSAGES = {
    "alpaca/identity.json": lambda row: alternating(
        ["\n".join(filter(None, [row["instruction"], row["input"]])), row["output"]]
    ),
    "sharegpt/dummy_conversation.json": lambda row: alternating(turn["value"] for turn in row["conversations"]),
    "messages/conversations.jsonl": lambda row: row["messages"],
    "src_tgt/multi_turn.jsonl": lambda row: alternating(
        text for pair in zip(row["src"], row["tgt"], strict=True) for text in pair
    ),
}


@pytest.mark.parametrize("name", AS_MESSAGES)
def test_ids_and_loss_masks(transformers5, tmp_path, name):
    path = tiny.SHARED_DATA / name
    records = json.loads(path.read_text()) if path.suffix == ".json" else tiny.read_jsonl(path)
    keys = {
        "model_name_or_path": MODEL,
        "dataset_name_or_path": str(path),
        "output_dir": str(tmp_path),
        "max_length": 8192,
    }
    rows, notes = Plan(check_config(keys, RunConfig)).train_data.tokenize()
    expected = transformers5.call("chat_tokens", locate(MODEL), list(map(AS_MESSAGES[name], records)))
    assert len(rows) == len(expected) == tiny.PUBLIC_FILES[name]
    assert [note for note in notes if not note.endswith("the column 'id' is not read")] == []
    for index, (ids, mask) in enumerate(expected):
        assert rows[index].input_ids.tolist() == ids[:-2]  # The line break after the last end token is left out.
        assert rows[index].labels.tolist() == [token if on else -100 for token, on in zip(ids, mask, strict=True)][1:-1]
