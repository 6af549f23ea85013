"""The workers and the cache give what one process gives without them, and a preview reads only the first rows."""

import errno
import json
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from loraga import InputError, preview
from loraga.data import dataset
from loraga.data.files import row_cache
from loraga.data.files.row_cache import cached_rows
from tests.support import rows, tiny
from tests.support.commands import flags

COLUMNS = {"text": "binary"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The cache's folder of rows. Data of any size goes into it."""
    monkeypatch.setenv("LORAGA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(row_cache, "LEAST_BYTES", 0)
    return tmp_path / "cache" / f"rows-{os.getuid()}"


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture
def path(tmp_path):
    """Some of its rows are cut, some are dropped, and a late one has a column that is not read."""
    records = [{"src": f"Say {n}.", "tgt": "ab " * (n % 9), "other": "x" if n == 25 else ""} for n in range(30)]
    return tiny.write_jsonl(tmp_path / "rows.jsonl", records)


def results(model, path, **keys):
    data = rows.open_data(model, path, **{"max_length": 24, "eval_split": 4} | keys)
    found = [data.source_digest, data.notes(), list(data.held_out.lines())]
    for part in (data.train, data.held_out):
        (tokens, notes), (prompts, more) = part.tokenize(), part.prompts(60, keep_all=True)
        sample, _ = part.sample(3, keys.get("seed", 0))
        found += [tokens.digest, notes, [row.labels.tolist() for row in tokens], list(prompts), more, sample.record()]
    return found


def uncached(model, path, **keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_cache, "LEAST_BYTES", 2**20)
        return results(model, path, **keys)


def writing(text):
    return lambda append: append(text)


def test_workers_and_the_cache_change_nothing(model, path, folder, monkeypatch, request):
    expected = uncached(model, path)
    assert not folder.exists() and all(note in str(expected) for note in ("lost the end", "were dropped", "'other'"))
    request.getfixturevalue("eager_workers")
    assert results(model, path) == expected
    monkeypatch.setattr(dataset, "load_examples", None)
    monkeypatch.setattr(dataset, "store_tokens", None)
    assert results(model, path) == expected
    assert not any(entry.stat().st_mode & 0o077 for entry in (folder, *folder.iterdir()))


def test_whatever_decides_the_tokens_is_in_the_key(model, path, tmp_path):
    template = tmp_path / "template.jinja"
    seen = [results(model, path)]

    def check(**keys):
        now = results(model, path, **keys)
        assert now == uncached(model, path, **keys) and now not in seen, keys
        seen.append(now)

    check(max_length=20)
    check(src_length=4)
    check(seed=1)
    check(prompt_template="Q {src}")
    check(src_field="tgt", tgt_field="src")
    for body in ("m.content", "m.content | upper"):
        template.write_text(rows.template(body))
        check(chat_template=str(template), max_length=64)
    status = path.stat()
    path.write_text(path.read_text().replace("Say", "Sag"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    check()
    tiny.write_tokenizer(model, merges=[("a", "b")])
    check()
    tiny.write_tokenizer(model, merges=[("a", "b")], eos_token="<s>")
    check()


def test_other_code_has_other_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("loraga.__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(row_cache, "_code_digest", row_cache._code_digest.__wrapped__)
    for code in (b"old", b"new"):
        (tmp_path / "rules.py").write_bytes(code)
        assert cached_rows("rows", COLUMNS, writing(code)).value("text", 0) == code


def test_the_first_bad_row_is_named_and_nothing_is_kept(model, path, folder, eager_workers):
    path.write_text(path.read_text() + '{"src": "a", "tgt": null}\n{"src": ]\n')
    with pytest.raises(InputError, match="line 31: tgt must be text"):
        rows.open_data(model, path)
    assert {entry.suffix for entry in folder.iterdir()} <= {".lock"}


def test_a_file_that_changes_while_it_is_read_is_refused(model, path, monkeypatch):
    load = dataset.load_examples

    def change_and_load(*arguments):
        path.write_text(path.read_text().replace("Say", "Sag"))
        return load(*arguments)

    monkeypatch.setattr(dataset, "load_examples", change_and_load)
    with pytest.raises(InputError, match="changed while it was being read"):
        rows.open_data(model, path)


def test_one_of_those_who_ask_at_once_writes_the_rows():
    writers = []

    def ask(number):
        def fill(append):
            writers.append(number)
            time.sleep(0.1)
            append(b"tokens")

        return cached_rows("rows", COLUMNS, fill).value("text", 0)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, range(3))) == [b"tokens"] * 3 and len(writers) == 1


@pytest.mark.parametrize("damage", [lambda whole: whole[:100], lambda whole: whole.replace(b"first", b"worst")])
def test_a_damaged_entry_is_made_again(folder, capsys, damage):
    cached_rows("rows", COLUMNS, writing(b"first"))
    (entry,) = folder.glob("*.arrow")
    entry.write_bytes(damage(entry.read_bytes()))
    entry.with_suffix(".partial").write_bytes(b"A killed writer left this.")
    assert cached_rows("rows", COLUMNS, writing(b"again")).value("text", 0) == b"again"
    assert "are damaged" in capsys.readouterr().err and not list(folder.glob("*.partial"))


@pytest.mark.parametrize("cause", ["Not a directory", "open to other users"])
def test_an_unusable_cache_is_named_once_and_the_rows_still_come(folder, capsys, cause):
    if cause == "Not a directory":
        folder.parent.touch()
    else:
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    for text in (b"one", b"two"):
        assert cached_rows("rows", COLUMNS, writing(text)).value("text", 0) == text
    assert capsys.readouterr().err.count(cause) == 1


def test_a_cache_that_fills_up_leaves_no_draft_and_no_worker(model, path, folder, eager_workers, monkeypatch, capsys):
    data, store = rows.open_data(model, path), dataset.store_tokens

    def fail_once(items, append):
        monkeypatch.setattr(dataset, "store_tokens", store)
        assert len(list(islice(items, 9))) == 9 and multiprocessing.active_children()
        kept.append(items)  # A traceback keeps it alive too.
        raise OSError(errno.ENOSPC, "No space left")

    kept = []
    monkeypatch.setattr(dataset, "store_tokens", fail_once)
    assert len(data.train.tokenize()[0]) == 26 and "No space left" in capsys.readouterr().err
    assert not multiprocessing.active_children() and not list(folder.glob("*.partial"))


def test_old_entries_and_those_beyond_the_limit_go_unless_they_are_in_use(folder, monkeypatch):
    def write(name, hours_ago):
        known = set(folder.glob("*.arrow"))
        opened = cached_rows(name, COLUMNS, writing(bytes(10_000)))
        (entry,) = set(folder.glob("*.arrow")) - known
        os.utime(entry, (time.time() - 3600 * hours_ago,) * 2)
        return entry, opened

    in_use, _opened = write("in use", 400)
    entries = [write(str(hours), hours)[0] for hours in (400, 3, 2, 0)]
    assert [entry.exists() for entry in entries] == [False, True, True, True]
    monkeypatch.setattr(row_cache, "_MOST_BYTES", 25_000)
    cached_rows("0", COLUMNS, None)
    assert [entry.exists() for entry in entries] == [False, False, True, True] and in_use.exists()


def test_a_preview_reads_only_the_first_rows_and_says_so(model, path, folder, monkeypatch, capsys):
    monkeypatch.setattr(preview, "_READ", 10)
    path.write_text(path.read_text() + json.dumps({"src": "a", "tgt": None}))
    keys = flags({"model_name_or_path": model, "dataset_name_or_path": path, "eval_split": 20})
    assert preview.main([*keys, "--rows", "2"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("Say 1.", "only the first 10 rows", "over 10 rows", "eval_split is not"))
    assert not folder.exists()
    assert preview.main([*keys, "--rows", "31"]) == 2 and "line 31" in capsys.readouterr().err
