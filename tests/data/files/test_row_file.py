"""Rows on disk read back as they were written, in any order, and take no memory."""

import numpy as np
import psutil
import pytest

from loraga import LoRAGAError
from loraga.data.files.row_file import RowFile, temporary_rows

COLUMNS = {"text": "binary", "number": "uint64"}


def test_rows_of_any_size_read_back_in_any_order():
    random = np.random.default_rng(0)
    texts = [random.bytes(size) for size in random.choice([0, 10, 3000, 200_000], 300, p=[0.1, 0.5, 0.35, 0.05])]
    texts[-1] = bytes(200_000)  # It fills a batch, so an empty one follows.
    numbers = [2**64 - 1 - index for index in range(len(texts))]

    def fill(append):
        for row in zip(texts, numbers, strict=True):
            append(*row)
        return {"note": "é"}

    file = temporary_rows(COLUMNS, fill)
    assert (len(file), file.summary, file.numbers("number").tolist()) == (300, {"note": "é"}, numbers)
    assert all(file.value("text", index) == texts[index] for index in random.permutation(300))
    with pytest.raises(IndexError):
        file.value("text", 300)


def test_rows_that_were_written_and_read_do_not_stay_in_memory():
    """Arrow's buffers and mapped pages are hidden from `tracemalloc`, so this looks at the whole process."""

    def written_and_read(count):
        file = temporary_rows(COLUMNS, lambda append: [append(bytes(10_000), n) for n in range(count)][0])
        assert sum(len(file.value("text", index)) for index in range(count)) == count * 10_000
        return file, file.numbers("number")

    written_and_read(100)
    before = psutil.Process().memory_info().rss
    _, numbers = kept = written_and_read(10_000)
    assert len(numbers) == len(kept[0]) and psutil.Process().memory_info().rss - before < 20e6  # They hold 100 MB.


def test_a_file_that_cannot_be_written_is_no_traceback(tmp_path):
    with pytest.raises(LoRAGAError, match="could not write .*No such file"):
        RowFile.write(tmp_path / "gone" / "rows.arrow", COLUMNS, lambda append: append(b"text", 1))
