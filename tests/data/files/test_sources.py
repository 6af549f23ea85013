"""Which files a setting means, the forms that they come in, and the columns that aren't read."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

from loraga import InputError
from loraga.data.tokens.tokenizer import Tokenizer
from tests.support import rows, tiny

PAIRS = [('你好, "x"', "007"), ("two\nlines", "再见")]
CSV = 'src,tgt\n"你好, ""x""",007\n"two\nlines",再见\n'
JSONL = "".join(json.dumps({"src": src, "tgt": tgt}, ensure_ascii=False) + "\n" for src, tgt in PAIRS)


def pairs(data):
    return [tuple(m["content"] for m in data.example(index)[1]["messages"]) for index in range(len(data))]


@pytest.fixture
def read(llama, tmp_path):
    def written_and_read(name, content, **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return rows.open_data(llama, tmp_path / name, **keys).train

    return written_and_read


def zipped(content, names=("rows.csv", "__MACOSX/._rows.csv")):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


def workbook(*sheets, formats=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for cells in sheets:
        sheet = book.create_sheet()
        for row in cells:
            sheet.append(row)
    for place, number_format in dict(formats).items():
        sheet[place].number_format = number_format
    book.save(file)
    return file.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, zipped])
def test_compressed_files(read, pack):
    for content in (CSV.encode("utf-16"), JSONL.encode(), workbook([("src", "tgt"), *PAIRS])):
        assert pairs(read("rows", pack(content))) == PAIRS
    with pytest.raises(InputError, match="rows is a truncated or damaged"):
        read("rows", pack(CSV.encode() * 50)[:-12])


def test_legacy_encodings(read):
    for text in (CSV, JSONL):
        with pytest.raises(InputError, match=r"line \d: the text is not valid UTF-8.*dataset_encoding"):
            read("rows", text.encode("gbk"))
        for saved, named in (("gbk", "gbk"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16")):
            assert pairs(read("rows", text.encode(saved), dataset_encoding=named)) == PAIRS
    assert (
        pairs(read("rows", b"src,tgt\n" + (b"a" * 1000 + b",b\n") * 200 + b"caf\xe9,c", dataset_encoding="cp1252"))[-1][
            0
        ]
        == "café"
    )
    for name in ("klingon", "rot13"):
        with pytest.raises(InputError, match="dataset_encoding.*no such text encoding"):
            read("rows", CSV, dataset_encoding=name)


def test_a_workbook(read):
    cells = [
        ("Export",),
        (),
        ("Question", "Answer", "When"),
        (*PAIRS[0], datetime.date(2024, 1, 2)),
        (),
        (12, 0.1 + 0.2),
    ]
    data = read("a.xlsx", workbook([("Notes",)], cells))
    assert pairs(data) == [PAIRS[0], ("12", "0.3")] and "'When' is not read" in data.column_notes[1]
    assert "the sheet 'Sheet1' is not read" in data.column_notes[0]


def test_parquet_values_are_the_ones_that_were_written(read):
    assert pairs(read("a", parquet(src=["a"], tgt=pyarrow.array([0.1], pyarrow.float32())))) == [("a", "0.1")]
    calls = [{"function": {"name": "f", "arguments": arguments}} for arguments in ({"x": 1}, {"y": 2})]
    data = read("a", parquet(messages=[rows.chat("Q", "A", tool_calls=calls)["messages"]], picture=[b"x"]))
    assert [call["function"] for call in data.example(0)[1]["messages"][1]["tool_calls"]] == [
        c["function"] for c in calls
    ]
    assert "'picture' is not read" in data.column_notes[0]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


SHAREGPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "CONTEXT"}, {"from": "human", "value": "2+2?"}]
HEADED = [("src", "tgt")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines({"conversations": SHAREGPT, "chosen": SHAREGPT[1], "rejected": SHAREGPT[1]}), "'chosen'.*preference"),
        ("prompt,chosen,rejected\na,b,c\n", "'chosen'.*preference"),
        (parquet(prompt=["a"], chosen=["b"], rejected=["c"]), "'chosen'.*preference"),
        (lines({"src": ["a"], "tgt": [], "response": ["b", "c"], "sort": [1, 0]}), "'sort'.*preference"),
        ("sentence,kind\nhello,greeting\nsend sms,text\nfoo,bar\n", "no header names"),
        (lines(rows.chat("Q", "A", tool_calls=[{"name": "f", "payload": {"x": 1}}])), "'payload', but no arguments"),
        (lines({"prompt": "2+2?", "completion": "5", "label": False}), "'label' marks an answer as bad"),
        (lines(*(rows.chat("Q", "A") | {"label": label} for label in (True, False))), "line 2: .*'label'.*KTO"),
        (lines({"instruction": "a", "output": "b", "kto_tag": False}), "'kto_tag'"),
        ("question,answer,label\na,b,FALSE\n", "'label' marks an answer as bad"),
        (lines(rows.chat("<image>", "A") | {"images": ["1.jpg"]}), "'images'.*multimodal"),
        (parquet(question=["a"], answer=["b"], image=[b"x"]), "'image'.*multimodal"),
        (lines(rows.chat([{"type": "image_url", "image_url": {}}], "A")), "'image_url'.*Multimodal"),
        (lines({"question": ["a", "b", "c"], "answer": ["d", "e", "f"]}), "ambiguous.*3 rows stored by column"),
        (lines({"text": "a", "label": "b"}, {"text": "c"}), "line 2: some rows have an answer"),
        ("src,tgt,\na,b,\nHello, world,c\n", "line 3: the row is ambiguous.*unnamed column"),
        (parquet(src=["a", "b"], tgt=[1.0, float("nan")]), "row 2: tgt must be text, but is null or missing"),
        (workbook([*HEADED, ("a", datetime.date(2024, 1, 2))]), "row 2: tgt is the date"),
        (workbook([*HEADED, ("a", "=1+1")]), "row 2: tgt is the formula"),
        (workbook([*HEADED, ("a", 0.5)], formats={"B2": "0%"}), "row 2: tgt is the number 0.5, shown in the format 0%"),
        (workbook([*HEADED, *PAIRS], [*HEADED, *PAIRS]), "the sheets .* all hold data"),
        (zipped(CSV, ["a.csv", "b.csv"]), "a zip archive of 2 files"),
        (lines(rows.chat("Q", "A", tool_calls=[{"name": "f", "arguments": "{oops"}])), "arguments must be a mapping"),
        (lines(rows.chat("Q", pieces="x")), "pieces must be a list"),
        (lines(rows.chat("Q", "A", loss=0.5)), "loss must be 0 or 1"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_rows_that_would_be_misread_are_refused(read, content, cause):
    with pytest.raises(InputError, match=f"rows.*{cause}"):
        read("rows", content)


def test_every_unread_column_is_named_once(read):
    record = {"question": "a", "answer": "b", "label": 0, "source": "web", "notes": "", "images": []}
    notes = read("rows", lines(record, record)).column_notes
    assert [note.rpartition(": ")[2] for note in notes] == [
        f"the column {c!r} is not read" for c in ("label", "source")
    ]
    assert (
        "'system' is not read"
        in read("rows", lines({"messages": [{"role": "system", "content": "a"}], "system": "b"})).column_notes[0]
    )
    chosen = read("rows", "prompt,chosen,rejected\na,b,c\n", src_field="prompt", tgt_field="chosen")
    assert (
        pairs(chosen) == [("a", "b")] and not chosen.column_notes and "'rejected' is left out" in chosen.column_hints[0]
    )


@pytest.mark.parametrize(
    "content",
    [
        "Format:,Text\nquestion,answer\nQ,A\n",
        lines({"instruction": "Q", "output": "A", "label": 0}),
        lines({"src": "Q", "tgt": "A", "label": [0, 1, 0]}),
        lines({"prompt": rows.chat("Q")["messages"], "completion": rows.chat("Q", "A")["messages"]}),
        lines({"prompt": "Q", "completion": {"from": "gpt", "value": "A"}}),
        lines(
            {"prompt": '[{"role": "user", "content": "Q"}]', "completion": '[{"role": "assistant", "content": "A"}]'}
        ),
        lines(rows.chat([{"type": "input_text", "text": "Q"}], [{"type": "output_text", "text": "A"}])),
    ],
)
def test_odd_forms_of_one_round(read, content):
    assert read("rows", content).example(0)[1] == rows.chat("Q", "A")


def test_utf16_without_a_mark_may_hold_control_characters(read):
    assert pairs(read("rows", "src,tgt\n\x1b[31mERR\x1b[0m,red".encode("utf-16-le"))) == [("\x1b[31mERR\x1b[0m", "red")]


def test_plain_text_is_learned_whole(llama, read):
    data = read("rows", lines({"text": "abcdefg"}, {"text": "h</s>"}, {"text": " "}), max_length=5)
    tokenized, notes = data.tokenize()
    texts = [rows.marked(tokenized[index], Tokenizer(llama)) for index in range(len(tokenized))]
    assert texts == ["a⟦bcde⟧", "e⟦fg</s>⟧", "h⟦</s>⟧"] and "split into several" in notes[0] and "is empty" in notes[1]
    assert "If one of intent is it, set tgt_field" in read("rows", "\ntext,intent\na,b\n").column_notes[0]
    assert read("rows", "id,body\n1,a\n", text_field="body").example(0)[1] == {"text": "a"}


def test_tokenized_rows_have_a_limit_and_a_warning(read):
    def row(size):
        return lines({"input_ids": [5] * size, "labels": [5] * size})

    assert "longer than the model's context of 256" in read("rows", row(300)).tokenize()[1][0]
    with pytest.raises(InputError, match="line 1: the row has 32769 tokens, and the limit is 32768"):
        read("rows", row(32769)).tokenize()
    assert read("rows", row(32769), max_length=40000).tokenize()[0][0].size == 32768


def folder_of(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(root / name, [{"src": name, "tgt": "a"}])
    return root


@pytest.mark.parametrize(
    ("train", "held_out", "unused"),
    [
        ("train.jsonl", "dev.json", "validation.jsonl test.jsonl extra.csv"),
        ("train.jsonl.gz", "validation.jsonl", ""),
        ("train/2.json train/10.json train/state-laws.json", "dev/a.json", "train/sub/x.json train/b.jl more/c.json"),
        (
            "data/train-00000-of-00002-ab12cd34ef.json data/train-00001-of-00002-0a1b2c3d4e.json",
            "data/validation-00000-of-00001.json",
            "data/test-00000-of-00001.json",
        ),
        ("train_1.jsonl train_2.jsonl", "val.jsonl", "train_old.jsonl"),
        ("part-1.jsonl part-2.jsonl", "", ""),
        ("train.v2.jsonl", "", "train-1.jsonl"),
    ],
)
def test_the_files_of_a_folder(llama, tmp_path, train, held_out, unused):
    folder_of(tmp_path, f"{train} {held_out} {unused} README.md dataset_info.json .hidden.json".split())
    data = rows.open_data(llama, tmp_path)
    assert [src for src, _ in pairs(data.train)] == train.split()
    assert ([src for src, _ in pairs(data.held_out)] if data.has_held_out else []) == held_out.split()
    said = " ".join(data.notes())
    assert all(name in said for name in unused.split()) and said.count(str(tmp_path)) == len(unused.split())


def test_lists_and_globs(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(folder_of(tmp_path, ["a1.jsonl", "a10.jsonl", "a2.jsonl", "b[1].jsonl", "x/train-0-of-2.json"]))
    data = rows.open_data(llama, "", dataset_name_or_path=["b[1].jsonl", "a*.jsonl"], eval_dataset_name_or_path="x/*")
    assert [src for src, _ in pairs(data.train)] == ["b[1].jsonl", "a1.jsonl", "a2.jsonl", "a10.jsonl"]
    assert data.train.example(3)[0] == "a10.jsonl, line 1" and len(data.held_out) == 1
    for setting, cause in (
        ("c*", "has no data file"),
        (["a1.jsonl", "a*"], "twice"),
        ("x", "1 of 2 shards"),
        (".", "no train"),
    ):
        with pytest.raises(InputError, match=cause):
            rows.open_data(llama, "", dataset_name_or_path=setting)


def test_other_splits_are_never_trained_on(llama, tmp_path):
    folder_of(
        tmp_path, ["a/train.jsonl", "a/test.jsonl", "b/data/train_sft-0-of-1.json", "b/data/test_sft-0-of-1.json"]
    )
    for setting, cause in (([str(tmp_path / "a")], "several splits"), (str(tmp_path / "b"), "name a file or a glob")):
        with pytest.raises(InputError, match=cause):
            rows.open_data(llama, "", dataset_name_or_path=setting)


def test_a_missing_shard_of_a_glob_gives_a_warning(llama, tmp_path):
    folder_of(tmp_path, ["train.jsonl", "x-0-of-2.json"])
    assert "only 1 of 2 shards" in rows.open_data(llama, tmp_path / "x-*").notes()[0]


def test_eval_split_is_drawn_by_the_seed(llama, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"src": f"{number:03}", "tgt": "a"} for number in range(200)])
    first, again, other = (
        rows.open_data(llama, path, eval_split=amount, seed=seed) for amount, seed in ((0.1, 1), (20, 1), (20, 2))
    )
    assert pairs(first.held_out) == pairs(again.held_out) != pairs(other.held_out) and len(first.held_out) == 20
    assert sorted(pairs(first.train) + pairs(first.held_out)) == pairs(rows.open_data(llama, path).train)
    held = {int(src) for src, _ in pairs(first.held_out)}
    assert set(first.train.sample(200, 1)[0].indices) == set(range(200)) - held
    for keys, cause in (({"eval_split": 200}, "leaves none"), ({"eval_split": 1.5}, "whole number")):
        with pytest.raises(InputError, match=cause):
            rows.open_data(llama, path, **keys)
