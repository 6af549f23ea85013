"""Rows as other trainers and other storage spell them are learned as their authors meant."""

import json

import datasets
import openpyxl
import pandas
import pytest

from loraga import InputError
from loraga.config.loading import check_config
from loraga.config.rl import GRPOConfig
from tests.support import rows, tiny


def said(role, content="", **keys):
    return {"role": role, "content": content} | keys


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **properties):
    """Its keys are in the order of the alphabet, which is how Arrow stores those of a pandas frame."""
    return {"function": {"name": name, "parameters": {"properties": properties, "type": "object"}}, "type": "function"}


def called(name, **keys):
    return said("tool_call", json.dumps({"name": name, "arguments": {}}), **keys)


def written(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


QUESTION, RESULT, TEXT = said("user", "Q"), said("tool", "4"), {"type": "string"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("chatml"), num_hidden_layers=1, max_position_embeddings=10**6)
    return tiny.write_tokenizer(folder, ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>"])


@pytest.fixture
def opened(model, tmp_path):
    def data(source, **keys):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        return rows.open_data(model, path, **{"chat_template": "chatml"} | keys)

    return data


@pytest.fixture
def texts(opened):
    def marked(source, **keys):
        """Each row with its learned parts in ⟦ and ⟧, and with ‹ and › around its turns."""
        data = opened(source, **keys)
        tokenized = data.train.tokenize()[0]
        found = [rows.marked(tokenized[index], data.encoder.tokenizer) for index in range(len(tokenized))]
        return [text.replace("<|im_start|>", "‹").replace("<|im_end|>", "›") for text in found]

    return marked


def parts(*pieces, key="text"):
    return [{"type": "text", key: text} | marks for text, marks in pieces]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ([said("assistant", "I look."), called("a")], f"⟦I look.\n{written('a')}›⟧"),
        ([said("assistant", "Hi."), said("assistant", "Oak")], "⟦Hi.\nOak›⟧"),
        ([said("assistant", json.dumps(parts(("Oak", {}))))], "⟦Oak›⟧"),
        ([called("a"), called("b")], f"⟦{written('a')}\n{written('b')}›⟧"),
        ([called("a", loss=False), called("b")], f"{written('a')}\n{written('b')}›"),
        ([said("assistant", "I look.", loss=False), called("a")], f"I look.⟦\n{written('a')}›⟧"),
        ([said("assistant", "I look."), called("a", loss=False)], f"⟦I look.⟧\n{written('a')}›"),
        ([said("assistant", "Oak", loss_weight=0.0)], "Oak›"),
        ([said("assistant", "Oak", loss_scale=0)], "Oak›"),
        ([said("assistant", parts(("Oak", {}), key="value"), loss_weight=1.0)], "⟦Oak›⟧"),
        ([said("assistant", parts(("Elm? ", {"train": False}), ("Oak", {"train": True})))], "Elm? ⟦Oak›⟧"),
        ([said("assistant", parts(("A", {}), (" B", {"weight": 0}), (" C", {})))], "⟦A⟧ B⟦ C›⟧"),
        (
            [said("assistant", "A B C", train_detail=[{"begin_offset": 2, "end_offset": 2, "train": True}])],
            "A ⟦B⟧ C⟦›⟧",
        ),
        (
            [said("assistant", [{"type": "reasoning", "value": "Hm.", "loss_weight": 0}, *parts(("Oak", {}))])],
            "<think>\nHm.⟦\n</think>\n\nOak›⟧",
        ),
        ([said("assistant", [{"type": "tool_call", "value": called("a")["content"]}])], f"⟦{written('a')}›⟧"),
    ],
)
def test_a_turn_is_whole_and_only_its_marked_parts_are_learned(texts, opened, tmp_path, turn, expected):
    records = [{"messages": [QUESTION, *turn, RESULT, said("assistant", "Done")]}]
    (found,) = texts(records)
    assert found == f"‹user\nQ›\n‹assistant\n{expected}\n‹tool\n4›\n‹assistant\n⟦Done›⟧"
    (tmp_path / "held_out.jsonl").write_text("\n".join(opened(records).train.lines()))
    assert texts(tmp_path / "held_out.jsonl") == [found]


def test_a_part_that_the_template_rewrites_is_never_learned_by_mistake(texts, tmp_path):
    (tmp_path / "upper.jinja").write_text(rows.template("m.content | upper"))
    record = {"messages": [QUESTION, said("assistant", parts(("elm", {"train": False}), ("oak", {})))]}
    with pytest.raises(InputError, match="rewrites 'elm'"):
        texts([record], chat_template=str(tmp_path / "upper.jinja"))


@pytest.mark.parametrize(
    ("template", "row"), [("chatml", "‹user\nQ›\n‹assistant\nIt is⟦ oak›⟧"), ("none", "QIt is⟦ oak</s>⟧")]
)
@pytest.mark.parametrize("completion", [" oak", [said("assistant", " oak")]])
def test_a_completion_continues_its_prefill(texts, opened, template, row, completion):
    records = [{"prompt": [QUESTION, said("assistant", "It is")], "completion": completion}]
    assert texts(records, chat_template=template) == [row]
    data = opened(records, chat_template=template).train
    trained, prompt = data.tokenize()[0][0], data.prompts(99)[0][0]
    assert prompt.answer == " oak" and list(prompt.tokens) == trained.input_ids[: trained.size - 4].tolist()


CALLS = [
    {
        "prompt": [QUESTION],
        "completion": [said("assistant", tool_calls=[call("a", x="1")])],
        "tools": [tool("a", x=TEXT)],
    },
    {
        "prompt": [said("user", "R", name="guest")],
        "completion": [said("assistant", tool_calls=[call("b", y="2")], weight=1)],
        "tools": [tool("b", y=TEXT)],
    },
]


def test_structure_that_storage_quotes_or_pads_is_restored(texts, tmp_path):
    expected, frame = texts(CALLS), pandas.DataFrame(CALLS)
    assert "null" not in "".join(expected) and "\\" not in "".join(expected)
    loaded = datasets.load.load_dataset(
        "json", data_files=str(tmp_path / "rows.jsonl"), cache_dir=str(tmp_path / "cache")
    )
    loaded["train"].to_parquet(tmp_path / "datasets.parquet")
    frame.to_parquet(tmp_path / "pandas.parquet")
    pandas.read_parquet(tmp_path / "pandas.parquet").to_json(tmp_path / "padded.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "printed.csv", index=False)
    frame.map(json.dumps).to_excel(tmp_path / "quoted.xlsx", index=False)
    assert "null" in (tmp_path / "padded.jsonl").read_text()
    for name in ("datasets.parquet", "pandas.parquet", "padded.jsonl", "printed.csv", "quoted.xlsx"):
        assert texts(tmp_path / name) == expected, name

    quoted = json.loads(json.dumps(CALLS))
    for record in quoted:
        function = record["tools"][0]["function"]
        function["parameters"] = json.dumps(function["parameters"])
        record["completion"] = [json.dumps(message) for message in record["completion"]]
    assert texts(quoted) == expected


def test_a_null_that_the_tool_takes_stays(texts):
    tools = [tool("a", x={"type": ["string", "null"], "default": None})]
    (found,) = texts([{"messages": [QUESTION, said("assistant", tool_calls=[call("a", x=None)])], "tools": tools}])
    assert '"default": null' in found and '"arguments": {"x": null}' in found


def test_messages_in_one_cell_are_messages_unless_the_row_is_about_them(texts):
    plain, talk = texts([{"prompt": "Q", "completion": "A"}]), json.dumps([QUESTION, said("assistant", "A")])
    assert texts([{"prompt": json.dumps([QUESTION]), "completion": "A"}]) == plain
    assert texts([{"prompt": "Q", "completion": str([said("assistant", "A")])}]) == plain
    for record in ({"prompt": talk, "completion": "A summary"}, {"prompt": "Write a chat", "completion": talk}):
        assert talk in texts([record])[0]
    message = json.dumps(said("assistant", "A"))
    assert message in texts([{"prompt": "Write a message", "completion": message}])[0]


@pytest.mark.parametrize("body", ["m.content | tojson if m.role == 'tool' else m.content", "m.content"])
def test_a_tools_result_that_is_a_mapping_is_written_as_json_once(texts, tmp_path, body):
    (tmp_path / "own.jinja").write_text(rows.template(f"({body}) ~ (m.tool_calls | tojson if m.tool_calls else '')"))
    messages = [QUESTION, called("a"), said("tool", {"found": True}), said("assistant", "Yes")]
    found = texts([{"messages": messages}], chat_template=str(tmp_path / "own.jinja"))[-1]
    assert '<turn>tool\n{"found": true}<done>' in found


@pytest.mark.parametrize("keys", [{}, {"src_field": "query"}, {"src_field": "query", "tgt_field": "response"}])
def test_query_response_and_history(texts, keys):
    record = {"system": "S", "history": [["a", "b"]], "query": "c", "response": "d"}
    assert texts([record], **keys) == ["‹system\nS›\n‹user\na›\n‹assistant\n⟦b›⟧\n‹user\nc›\n‹assistant\n⟦d›⟧"]


def test_a_merged_cell_counts_for_each_of_its_rows(texts, tmp_path):
    book = openpyxl.Workbook()
    for cells in [("system", "src", "tgt"), ("S", "a", "b"), (None, "c", "d"), (None, None, None), (None, "e", "f")]:
        book.active.append(cells)
    for cells in ("A2:A4", "B3:B4", "C3:C4"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "rows.xlsx")
    rounds = [
        {"system": "S", "src": "a", "tgt": "b"},
        {"system": "S", "src": "c", "tgt": "d"},
        {"src": "e", "tgt": "f"},
    ]
    assert texts(tmp_path / "rows.xlsx") == texts(rounds)


def test_a_prompt_column_that_is_empty_throughout_is_refused(opened):
    with pytest.raises(InputError, match="column 'question' is empty in every row"):
        opened([{"question": " ", "answer": "a", "text": "q"}, {"question": "", "answer": "b", "text": "r"}])


def test_a_quoted_number_in_a_config_is_a_number_where_the_key_takes_one():
    quoted = {
        "learning_rate": "1e-4",
        "lora_rank": "16",
        "reward_weights": ["0.5"],
        "run_name": "7",
        "stop_tokens": ["7"],
    }
    config = check_config({"model_name_or_path": "7"} | quoted, GRPOConfig)
    assert [getattr(config, key) for key in quoted] == [1e-4, 16, [0.5], "7", ["7"]]


def test_a_prompt_is_cut_only_if_its_row_does_not_fit_and_keeps_its_frame(texts):
    records = [{"messages": [said("system", "Be brief."), said("user", "é" * 600 + "end"), said("assistant", "A")]}]

    def row(count):
        return [f"‹system\nBe brief.›\n‹user\n{'é' * count}end›\n‹assistant\n⟦A›⟧"]

    assert texts(records, max_length=8192) == texts(records, src_length=9) == row(600)  # No cut could reach 9.
    assert texts(records, max_length=63) == texts(records, src_length=61) == row(10)  # An é is two tokens here.


def test_a_named_encoding_is_obeyed_however_the_file_begins(opened, tmp_path):
    path = tmp_path / "rows.csv"
    for filler in (0, 200):
        path.write_bytes(("src,tgt\n" + f"{'a' * 1000},b\n" * filler + "你好,c\n").encode())
        for encoding, expected in ((None, "你好"), ("utf-8", "你好"), ("gbk", "你好".encode().decode("gbk"))):
            assert (
                opened(path, dataset_encoding=encoding).train.example(filler)[1]["messages"][0]["content"] == expected
            )


def test_a_byte_order_mark_names_its_files_encoding(opened, tmp_path):
    (tmp_path / "excel.csv").write_text("src,tgt\ncafé,b", "utf-8-sig")
    data = opened(tmp_path / "excel.csv", dataset_encoding="cp1252")
    assert data.train.example(0)[1]["messages"][0]["content"] == "café"


def test_a_template_without_tool_calls_points_to_chatml(texts, tmp_path):
    (tmp_path / "plain.jinja").write_text(rows.template())
    with pytest.raises(InputError, match="can't write tool calls. Set chat_template to chatml"):
        texts([{"messages": [QUESTION, called("a")]}], chat_template=str(tmp_path / "plain.jinja"))
