"""Tool calls are scored by their names and arguments, at every turn of a conversation."""

import pytest

from loraga.rewards import makes_same_calls
from loraga.rollout.answers import Tally, answer_all
from loraga.rollout.interface import Completion, Sampling
from tests.support import rows, tiny

A, B = '{"name": "a", "arguments": {"x": 1, "y": "p q"}}', '{"name": "b", "arguments": {}}'
TAGGED = f"<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>"
XML = "<function=a>\n<parameter=y>\np q\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("prediction", "calls", "is_right"),
    [
        (f"<think>{A}</think>I look.<tool_call>{B}</tool_call><tool_call>{A}</tool_call>", TAGGED, True),
        (f"<tool_call>{A}</tool_call>", TAGGED, False),
        (f"<think>{TAGGED}", TAGGED, False),
        ('{"arguments":{"y":"p q","x":1.0},"name":"a"}', A, True),
        (A.replace("p q", "pq"), A, False),
        (A.replace('"a"', '"b"'), A, False),
        (A[:-1], A, False),
        (A.replace("1", "true"), A, False),
        ('I use a. [call a {"x":1}]', '[call a {"x": 1}]', True),
        ('I use a. [call b {"x":1}]', '[call a {"x": 1}]', False),
        (XML.replace("\n", ""), XML, True),
        (XML.replace("p q", "pq"), XML, False),
    ],
)
def test_the_same_calls(prediction, calls, is_right):
    assert makes_same_calls(prediction, calls) == is_right


def test_each_call_of_a_conversation_is_asked_for_and_scored(tmp_path):
    model = tiny.write_tokenizer(
        tiny.write_model(tmp_path / "model", num_hidden_layers=1), ["<|im_start|>", "<|im_end|>"]
    )
    turns = [("user", "Q"), ("assistant", "I look."), ("tool_call", A), ("tool", "4"), ("tool_call", B), ("tool", "5")]
    talk = {"messages": [{"role": role, "content": text} for role, text in (*turns, ("assistant", "Nine"))]}
    data = rows.open_data(
        model, tiny.write_jsonl(tmp_path / "a.jsonl", [talk, rows.chat("R", "No")]), chat_template="chatml"
    )
    tokenizer = data.encoder.tokenizer

    def sample(requests, sampling, tick):
        """It calls a, with other spacing, until it has the last result."""
        asked = [tokenizer.decode(request.prompt) for request in requests]
        said = ["Nine" if "5<|im_end|>" in text else f"<tool_call>{A}</tool_call>" for text in asked]
        return [Completion(tokenizer.encode(text), []) for text in said]

    tally, sampling = Tally(), Sampling(9, 0.0, frozenset(), 2)
    first, second = tally.counting(
        answer_all(data.train.prompts(999, keep_all=True)[0], sample, sampling, tokenizer, 0)
    )
    assert [(turn["turn"], turn["call_match"]) for turn in first["earlier_calls"]] == [(1, True), (3, False)]
    assert first["exact_match"] and not second["exact_match"] and "earlier_calls" not in second
    assert (tally.rows, tally.calls, tally.right_calls) == (2, 2, 1)
