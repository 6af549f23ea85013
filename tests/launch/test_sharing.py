"""Processes that an outside launcher started race for the same results."""

import os
import sys

import pytest

from loraga import LoRAGAError
from loraga.launch.sharing import HostShare
from tests.support.commands import finish, spawn

RANK = """
import os, pathlib, sys, time
from loraga.launch.sharing import HostShare

def fill(append):
    pathlib.Path(sys.argv[1], f"made-{os.getpid()}").touch()
    time.sleep(1)
    append(b"tokens")

print(HostShare(os.getppid(), sys.argv[1])("rows", {"text": "binary"}, fill).value("text", 0).decode())
"""


def test_one_process_writes_the_rows_and_all_read_them(tmp_path):
    ranks = [spawn([sys.executable, "-c", RANK, tmp_path]) for _ in range(3)]
    assert [finish(rank) for rank in ranks] == [(0, "tokens\n")] * 3 and len(list(tmp_path.glob("made-*"))) == 1
    share = HostShare(os.getpid(), str(tmp_path))

    def ask():
        return share("rows", {"text": "binary"}, lambda append: "written again")

    rows = ask()
    share.clear()
    assert rows.value("text", 0) == b"tokens"
    assert (len(ask()), ask().summary) == (0, "written again")
    share._folder.chmod(0o777)
    with pytest.raises(LoRAGAError, match="open to other users"):
        ask()
    share.clear()
    assert not list(share._folder.parent.glob(f"{share._folder.name}*"))


def test_rows_that_were_left_half_written_are_written_again(tmp_path):
    def failing(append):
        append(1)
        raise LoRAGAError("bad row")

    share = HostShare(os.getpid(), str(tmp_path))
    with pytest.raises(LoRAGAError, match="bad row"):
        share("rows", {"number": "int32"}, failing)
    assert share("rows", {"number": "int32"}, lambda append: append(2)).numbers("number").tolist() == [2]
    share.clear()
