import gc
import os
import signal

import pytest

from loraga.compat.cpu import choose_mkl_kernels
from tests.support import forks, tiny

choose_mkl_kernels()
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads
# Paddle's launcher picks a port seconds before a rank binds it. Keep each worker's from the others' and the kernel's.
FIRST_PORT = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
os.environ["PORT_RANGE"] = f"{FIRST_PORT}:{FIRST_PORT + 499}"
forks.install()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that Paddle and PaddleNLP have imported


@pytest.fixture(scope="session", autouse=True)
def children_heed_signals():
    """Under nohup or in the background, pytest ignores some signals. Children inherit that, but not a handler."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *unused: None)


@pytest.fixture(scope="session", autouse=True)
def model_cache(tmp_path_factory):
    os.environ["LORAGA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama in Hugging Face's format."""
    return tiny.write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder with tokenized train.jsonl and dev.jsonl."""
    folder = tmp_path_factory.mktemp("data")
    tiny.write_jsonl(folder / "train.jsonl", tiny.token_rows(21, seed=1))
    tiny.write_jsonl(folder / "dev.jsonl", tiny.token_rows(5, seed=2))
    return folder


@pytest.fixture
def settings(llama, data, tmp_path):
    return tiny.settings(llama, data, tmp_path / "out")
