"""Narrow data on a real model. Tiny random models don't diverge on it."""

import pytest

from tests.support import tiny
from tests.support.commands import SFT, metrics, run

pytestmark = pytest.mark.peers


@pytest.mark.parametrize(("method", "distinct"), [("whitened", 100), ("lora_ga", 5)])
def test_narrow_data_converges_without_a_spike_or_a_second_attempt(tmp_path, capsys, method, distinct):
    sums = [{"src": f"{n // 10} + {n % 10} =", "tgt": f" {n // 10 + n % 10}"} for n in range(100)]
    keys = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "chat_template": "none",
        "dataset_name_or_path": tiny.write_jsonl(tmp_path / "sums.jsonl", (sums[7 :: 100 // distinct] * 13)[:100]),
        "output_dir": tmp_path / "out",
    }
    first, *later = metrics(run(SFT, keys, lora_init=method, max_steps=12, save_strategy="no"), "loss").values()
    assert "diverged" not in capsys.readouterr().out
    assert max(later) < first and later[-1] < 0.4 * first
