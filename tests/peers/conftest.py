import json
import os
import select
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import ROOT, TIMEOUT

PEERS = ROOT / ".venv-peers"


class Peer:
    def __init__(self, scratch, **environment):
        assert (PEERS / "bin" / "python").exists(), "run these tests with `make test-peers`"
        self.scratch = scratch
        command = [PEERS / "bin" / "python", Path(__file__).with_name("peer.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment["HF_HUB_OFFLINE"] = "1"  # On some processors, bitsandbytes would fetch a kernel from the Hub.
        self.process = subprocess.Popen(command, text=True, env=os.environ | environment, **pipes)

    def call(self, name, *arguments):
        print(json.dumps([name, arguments], default=str), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], TIMEOUT)[0], "the peer timed out"
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def logits(self, folder, rows, adapter=None):
        self.call("logits", folder, rows, self.scratch / "logits.npy", adapter)
        return np.load(self.scratch / "logits.npy")


@pytest.fixture(scope="session")
def transformers5(tmp_path_factory):
    peer = Peer(tmp_path_factory.mktemp("peer"))
    assert peer.call("version").startswith("5.")
    yield peer
    peer.process.kill()


@pytest.fixture(scope="session")
def transformers4(tmp_path_factory):
    peer = Peer(tmp_path_factory.mktemp("peer"), PYTHONPATH=str(PEERS / "transformers4"))
    assert peer.call("version").startswith("4.")
    yield peer
    peer.process.kill()
