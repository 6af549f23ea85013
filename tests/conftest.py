import gc
import os
import signal
from pathlib import Path

import pytest

from loraga.compat.cpu import choose_mkl_kernels
from tests.support import forks, shortcuts, tiny

choose_mkl_kernels()
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads
# Paddle's launcher picks a port seconds before a rank binds it. Keep each worker's from the others' and the kernel's.
FIRST_PORT = 20000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
os.environ["PORT_RANGE"] = f"{FIRST_PORT}:{FIRST_PORT + 499}"
forks.install()
shortcuts.install()

# The workers take the files in this order, and then all others, so that they end together.
SLOWEST_FILES = [
    "peers/test_smollm2.py",
    "parallel/test_layouts.py",
    "accelerator/test_simulated.py",
    "launch/test_hosts.py",
    "launch/test_faults.py",
    "peers/test_families.py",
    "peers/test_exports.py",
    "peers/test_real_defaults.py",
    "trainer/test_sft.py",
    "model/test_quantized.py",
    "trainer/rl/test_runs.py",
    "adapter/test_stock_saves.py",
    "test_packaging.py",
    "parallel/test_user_script.py",
    "trainer/rl/test_vllm.py",
    "trainer/test_divergence.py",
    "trainer/test_output_dir.py",
    "trainer/test_defaults.py",
]


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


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
def settings(llama, data, tmp_path, request):
    """A short run. `pytest.mark.settings(key=value)` changes it for a file or a test."""
    keys = tiny.settings(llama, data, tmp_path / "out") | tiny.TWO_PASSES
    for mark in reversed(list(request.node.iter_markers("settings"))):
        keys |= mark.kwargs
    return keys


@pytest.fixture
def drawn_plots(monkeypatch):
    """Without this, a run's loss.png or reward.png holds only the curves' numbers."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", shortcuts.save_figure)


@pytest.fixture
def eager_workers(monkeypatch):
    """Even a few rows go to two workers, in many chunks."""
    monkeypatch.setattr("loraga.workers.usable_cores", lambda: 2)
    monkeypatch.setattr("loraga.workers._SECONDS_ALONE", 0)
    monkeypatch.setattr("loraga.workers._CHUNK_BYTES", 1000)
