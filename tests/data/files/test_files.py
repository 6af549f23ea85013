"""Every way of saving the same rows reads the same, and a broken file is refused with its place."""

import csv
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loraga import InputError
from loraga.data.dataset import Dataset
from loraga.data.examples.columns import Fields
from loraga.data.files.opening import MAX_ROW_CHARACTERS
from tests.support import tiny

PAIRS = [
    ('He said "hi", twice; ok', "007"),
    ("two\nlines", "1.50"),
    ("  {{name}} 你好 é", "NaN"),
    ("a|b\tc", "TRUE"),
]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def examples(path, src=None, tgt=None):
    data = Dataset(path, Fields(src, tgt), None, tiny.VOCAB)
    return [data.example(index)[1] for index in range(len(data))]


def pairs(path, *fields):
    return [tuple(message["content"] for message in example["messages"]) for example in examples(path, *fields)]


def table(rows=PAIRS, header=("src", "tgt"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def records(rows=PAIRS, keys=("src", "tgt")):
    return [dict(zip(keys, row, strict=True)) for row in rows]


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


TEXTS = {
    "a.jsonl": lines(records()),
    "lines.json": lines(records(), ensure_ascii=False),
    "blank.jsonl": "\n \n" + lines(records()).replace("}\n", "}\n\n{}\n").rstrip(),
    "pretty.jsonl": lines(records(), indent=2),
    "array.json": json.dumps(records(), indent=1),
    "array.jsonl": json.dumps(records()),
    "array.csv": json.dumps(records()),
    "keys.jsonl": lines(records(keys=(" Prompt", "COMPLETION "))),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "[Draft] Export, March\n,\n\n" + table(),
    "empty-rows.csv": table([PAIRS[0], (), ("", ""), *PAIRS[1:], (" ", "")]),
    "header.csv": table(header=(" Question ", " ANSWER ")),
    "spaced.csv": "src, tgt\n" + "".join('"{}", "{}"\n'.format(src.replace('"', '""'), tgt) for src, tgt in PAIRS),
    "more-columns.csv": table([(i, tgt, src, "") for i, (src, tgt) in enumerate(PAIRS)], ("", "tgt", "src", "")),
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_saved_forms(tmp_path, encoding, newline):
    for name, text in TEXTS.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        assert pairs(tmp_path / name) == PAIRS, name


def test_parquet(tmp_path):
    rows = [row | {"picture": b"\x00"} for row in records()]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.bin")
    assert pairs(tmp_path / "rows.bin") == PAIRS
    (tmp_path / "cut").write_bytes((tmp_path / "rows.bin").read_bytes()[:-20])
    with pytest.raises(InputError, match="cut is truncated"):
        pairs(tmp_path / "cut")


def test_numbers_stay_as_written_and_unquoted_tsv_keeps_its_quotes(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": 1e3, "label": 1.50}\n{"text": "a", "label": 7}')
    assert pairs(tmp_path / "a.jsonl") == [("1e3", "1.50"), ("a", "7")]
    (tmp_path / "a.tsv").write_text('src\ttgt\n"Hi" there\ta\n"open\tb\nclose"\tc\n')
    assert pairs(tmp_path / "a.tsv") == [('"Hi" there', "a"), ('"open', "b"), ('close"', "c")]


def test_named_fields_come_before_detection(tmp_path):
    (tmp_path / "a.csv").write_text("src,tgt,My Notes\na,b,c\n")
    assert [pairs(tmp_path / "a.csv", *fields) for fields in (("my notes", "src"), (None, "My Notes"))] == [
        [("c", "a")],
        [("a", "c")],
    ]


def conversation(*texts, system="be brief"):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


@pytest.mark.parametrize(
    "record",
    [
        {"src": ["a", "c\nd"], "tgt": ["b", "e"], "context": {"system": "be brief"}},
        {"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]], "system": "be brief"},
        {
            "system": "be brief",
            "conversations": [
                {"from": w, "value": t} for w, t in zip(["human", "gpt"] * 2, ["a", "b", "c\nd", "e"], strict=True)
            ],
        },
        {"messages": conversation("a", "b", [{"type": "text", "text": "c\nd"}], "e")},
        {"messages": json.dumps(conversation("a", "b", "c\nd", "e"))},
        {"prompt": conversation("a"), "completion": conversation("", "b", "c\nd", "e")[2:]},
    ],
)
def test_row_formats(tmp_path, record):
    assert examples(tiny.write_jsonl(tmp_path / "a.jsonl", [record])) == [
        {"messages": conversation("a", "b", "c\nd", "e")}
    ]


GOOD = b'{"src": "a", "tgt": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"src": "a", "tgt": "b"\n' + GOOD, "line 2: not valid JSON"),
        ("a.jsonl", GOOD * 3 + b'{"src": "caf\xe9", "tgt": "b"}', "line 4: the text is not valid UTF-8"),
        ("a.jsonl", GOOD + b'{"src": "a", "tgt": null}', "line 2: tgt must be text, but is null"),
        ("a.jsonl", GOOD + b'{"src": "a", "tgt": "b", "tgt": "c"}', "line 2: the key 'tgt' occurs twice"),
        (
            "a.jsonl",
            GOOD + b'{"src": "a", "tgt": "b", "TGT": "c"}',
            "line 2: the columns 'tgt', 'TGT' mean the same",
        ),
        ("a.jsonl", GOOD + b'{"src": ["a", "b"], "tgt": ["c"]}', "line 2: src has 2 turns and tgt has 1"),
        ("a.jsonl", GOOD + b'{"src": "\\ud83d", "tgt": "c"}', "line 2: src holds half"),
        ("a.jsonl", GOOD + b"[1, 2]", "line 2: expected a JSON object"),
        ("a.jsonl", b'{"q": "a", "r": "b"}', "line 1: no prompt and answer among the columns 'q', 'r'"),
        ("a.jsonl", b'{"messages": [{"role": "judge", "content": "x"}]}', "role 'judge'"),
        ("a.jsonl", b'{"src": ' + b"[" * 10**5, "line 1: the row is nested too deeply"),
        (
            "a.jsonl",
            GOOD + b'{"src": "' + b"x" * MAX_ROW_CHARACTERS,
            "line 2: the row is longer than the limit",
        ),
        ("a.json", b"[\n" + GOOD + b"," + GOOD, "line 4: the array is never closed"),
        ("a.csv", b"src,tgt\na,b\nHello, world,c\n", "line 3: the row has 3 cells"),
        ("a.csv", b'src,tgt\n"a\nb",c\nd\n', "line 4: the row has 1 cells"),
        ("a.csv", b'src,tgt\na,b\n"open,c\nd,e\n', "line 3: a quote opens"),
        ("a.csv", b"src,tgt,tgt\na,b,c\n", "line 1: two columns"),
        ("a.csv", b"a,b\nc,d\n", "no header names"),
        ("a.csv", b"src,tgt\n", "is empty"),
        ("a.csv", b"src,tgt\n" + b"x" * (MAX_ROW_CHARACTERS + 1), "line 2: the row is longer than the limit"),
        ("a.csv", b"PK\x03\x04...", "workbook"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_broken_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        examples(tmp_path / name)


cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1).filter(str.strip)
tables = st.lists(st.tuples(cells, cells).filter(lambda row: row != ("src", "tgt")), min_size=1, max_size=5)


@SEEDED
@given(
    tables,
    st.sampled_from([",", ";", "\t", "|", "lines", "array"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_text_survives_any_format(tmp_path_factory, rows, form, encoding):
    json_forms = {
        "lines": lines(records(rows), ensure_ascii=False),
        "array": json.dumps(records(rows), indent=1),
    }
    path = tmp_path_factory.getbasetemp() / "round-trip"
    path.write_bytes((json_forms.get(form) or table(rows, delimiter=form)).encode(encoding))
    assert pairs(path) == rows


@SEEDED
@given(st.sampled_from(sorted(TEXTS)), st.integers(0, 300), st.integers(0, 5), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, start, removed, added):
    content, path = TEXTS[name].encode(), tmp_path_factory.getbasetemp() / name
    path.write_bytes(content[:start] + added + content[start + removed :])
    try:
        assert pairs(path)
    except InputError as error:
        assert name in str(error)


values = st.recursive(
    st.none() | st.booleans() | st.integers(-200, 300) | st.sampled_from(["", "a", "user", "assistant", "[1]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "weight", "system"]), inner)
    ),
    max_leaves=8,
)
KEY_SETS = [
    ["src", "tgt", "context"],
    ["messages", "system"],
    ["input_ids", "labels", "attention_mask"],
    ["instruction", "output", "history", "input"],
]


@SEEDED
@given(st.sampled_from(KEY_SETS).flatmap(lambda keys: st.fixed_dictionaries(dict.fromkeys(keys, values))))
def test_a_row_of_any_shape_is_read_or_refused_but_never_crashes(tmp_path_factory, record):
    try:
        (example,) = examples(tiny.write_jsonl(tmp_path_factory.getbasetemp() / "row.jsonl", [record]))
        assert all(isinstance(message["content"], str) for message in example.get("messages", []))
    except InputError as error:
        assert "row.jsonl" in str(error)


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
@pytest.mark.wide
def test_rows_are_not_held_in_memory(tmp_path, name, monkeypatch):
    monkeypatch.setattr("loraga.workers.usable_cores", lambda: 2)
    monkeypatch.setattr("loraga.workers._CHUNK_BYTES", 2**14)  # A few chunks for each worker are on their way.
    rows = [(f"{index} " + "word " * 200, "answer") for index in range(5000)]
    (tmp_path / name).write_text(
        {"a.jsonl": lines(records(rows)), "array.json": json.dumps(records(rows)), "a.csv": table(rows)}[name]
    )
    tracemalloc.start()
    count = len(Dataset(tmp_path / name, Fields(), None, tiny.VOCAB))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000 and peak < (tmp_path / name).stat().st_size / 5


@pytest.mark.skipif(not tiny.SHARED_DATA.exists(), reason=f"needs the public data sets in {tiny.SHARED_DATA}")
@pytest.mark.parametrize(("name", "count"), tiny.PUBLIC_FILES.items())
def test_public_data_sets_load(name, count):
    assert len(examples(tiny.SHARED_DATA / name)) == count
