"""Processes that an outside launcher started race for the same results."""

import os
import sys

import pytest

from loraga import LoRAGAError
from loraga.launch.sharing import HostShare
from tests.support.commands import finish, spawn

RANK = """
import os, pathlib, sys, time
from loraga.data.files.spool import Spool
from loraga.launch.sharing import HostShare

def make():
    pathlib.Path(sys.argv[1], f"made-{os.getpid()}").touch()
    time.sleep(1)
    spool = Spool()
    spool.append(b"tokens")
    return spool

print(HostShare(os.getppid(), sys.argv[1])("rows", make)[0].decode())
"""


def test_one_process_makes_a_result_and_all_read_it(tmp_path):
    ranks = [spawn([sys.executable, "-c", RANK, tmp_path]) for _ in range(3)]
    assert [finish(rank) for rank in ranks] == [(0, "tokens\n")] * 3 and len(list(tmp_path.glob("made-*"))) == 1
    share = HostShare(os.getpid(), str(tmp_path))
    spool = share("rows", list)
    share.clear()
    assert spool[0] == b"tokens" and share("rows", list) == []
    share._folder.chmod(0o777)
    with pytest.raises(LoRAGAError, match="open to other users"):
        share("rows", list)
    share._folder.chmod(0o700)
    share.clear()
